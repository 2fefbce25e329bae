"""Helpers that read the data embedded in an HTML report without a browser."""

import base64
import gzip
import json
import re


def _extract_script(text, element_id):
    return re.search(f'<script id="{element_id}"[^>]*>(.*?)</script>', text, re.DOTALL)[1]


def read_page_data(path):
    """Return the parsed JSON of the `page` script element."""
    return json.loads(_extract_script(path.read_text(), "page"))


def read_page_rows(path):
    """Return the decompressed JSON of the `rows` script element, or an empty string if empty."""
    encoded_rows = _extract_script(path.read_text(), "rows")
    if not encoded_rows:
        return ""
    return json.loads(gzip.decompress(base64.b64decode(encoded_rows)))


def read_full_text(path):
    """Return the text of the report with its `rows` script element decompressed."""
    text = path.read_text()
    return text.replace(_extract_script(text, "rows") or "\0", json.dumps(read_page_rows(path)))
