"""A griffe extension that converts docstrings to Markdown and corrects displayed defaults."""

import re

import griffe


def _format_reference_list(section: re.Match) -> str:
    references = re.split(r"(?<=\.)\n", section[2])
    return section[1] + "\n".join(
        "- " + reference.replace("-\n", "-").replace("\n", " ") for reference in references
    )


class MarkdownDocstrings(griffe.Extension):
    """Adapt NumPy-style docstrings for the Markdown API reference."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Remove reStructuredText `::` markers and format the References section as a list."""
        if obj.docstring:
            text = re.sub(r"^::\n\n", "", obj.docstring.value, flags=re.M)
            text = re.sub(r"::$", ":", text, flags=re.M)
            obj.docstring.value = re.sub(
                r"(References\n-+\n)(.+(?:\n.+)*)", _format_reference_list, text
            )

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        """Correct the parameter defaults of every object in `pkg`."""
        _copy_defaults_from_signatures(pkg)


def _copy_defaults_from_signatures(obj: griffe.Object) -> None:
    """Replace the defaults parsed from docstrings with those of the signatures, recursively.

    The NumPy parser takes the first of {"a", "b"} as the default, and gives `x, y` the same one.
    """
    if obj.docstring and (obj.is_function or obj.is_class):
        obj.docstring.parser = "numpy"
        signature = obj.parameters
        for section in obj.docstring.parsed:
            if section.kind is griffe.DocstringSectionKind.parameters:
                for parameter in section.value:
                    parameter.value = (
                        signature[parameter.name].default if parameter.name in signature else None
                    )
    for member in obj.members.values():
        if not member.is_alias:
            _copy_defaults_from_signatures(member)
