"""Frequency tables from the literature, as "pattern:count" with one digit for each item."""

import pandas as pd

_TABLES = {
    # Agresti (2002), Categorical Data Analysis, table 13.1
    "carcinoma": (
        "A B C D E F G",
        "1111111:34 1111211:2 1211111:6 1211112:1 1211211:4 1211212:5 2111111:2 2121212:1 "
        "2211111:2 2211112:1 2211211:2 2211212:7 2211222:1 2212112:1 2212212:2 2212222:3 "
        "2221212:13 2221222:5 2222212:10 2222222:16 ",
    ),
    # Dayton (1998), Latent Class Scaling Analysis
    "cheating": (
        "LIEEXAM LIEPAPER FRAUD COPYEXAM",
        "1111:207 1112:46 1121:7 1122:5 1211:13 1212:4 1221:1 1222:2 2111:10 2112:3 2121:1 "
        "2122:2 2211:11 2212:4 2221:1 2222:2 ",
    ),
    # McCutcheon (1987), Latent Class Analysis
    "gss82": (
        "PURPOSE ACCURACY UNDERSTA COOPERAT",
        "1111:419 1112:35 1113:2 1121:71 1122:25 1123:5 1211:270 1212:25 1213:4 1221:42 1222:16 "
        "1223:5 2111:23 2112:4 2113:1 2121:6 2122:2 2211:43 2212:9 2213:2 2221:9 2222:3 2223:2 "
        "3111:26 3112:3 3121:1 3122:2 3211:85 3212:23 3213:6 3221:13 3222:12 3223:8 ",
    ),
    # Qu, Tan and Kutner (1996), Biometrics 52
    "dentistry": (
        "dentist1 dentist2 dentist3 dentist4 dentist5",
        "00000:1880 00001:789 00010:43 00011:75 00100:23 00101:63 00110:8 00111:22 01000:188 "
        "01001:191 01010:17 01011:67 01100:15 01101:85 01110:8 01111:56 10000:22 10001:26 "
        "10010:6 10011:14 10100:1 10101:20 10110:2 10111:17 11000:2 11001:20 11010:6 11011:27 "
        "11100:3 11101:72 11110:1 11111:100 ",
    ),
    # Joseph, Gyorkos and Coupal (1995), American Journal of Epidemiology 141
    "strongyloides": (
        "stool serology",
        "11:38 10:2 01:87 00:35 ",
    ),
}


def get_pattern_counts(name):
    """Return a frame with a row for each pattern, and its count in the column `n`."""
    item_names, entries = _TABLES[name]
    pairs = (entry.split(":") for entry in entries.split())
    rows = [[*map(int, pattern), int(count)] for pattern, count in pairs]
    return pd.DataFrame(rows, columns=[*item_names.split(), "n"])


def get_responses(name):
    """Return a frame with a row for each respondent."""
    patterns = get_pattern_counts(name)
    return patterns.loc[patterns.index.repeat(patterns.pop("n"))].reset_index(drop=True)


def get_tuberculin_counts():
    """Return two tests in two populations (Hui and Walter, 1980, Biometrics 36)."""
    return pd.DataFrame(
        {
            "mantoux": [1, 1, 0, 0, 1, 1, 0, 0],
            "tine": [1, 0, 1, 0, 1, 0, 1, 0],
            "population": [
                "school",
                "school",
                "school",
                "school",
                "sanatorium",
                "sanatorium",
                "sanatorium",
                "sanatorium",
            ],
            "n": [14, 4, 9, 528, 887, 31, 37, 367],
        }
    )
