"""Takes the examples out of the manual's pages."""

import re


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def save_files(page, folder):
    """A block whose first line is a comment with a file's name is that file."""
    for block in blocks(page, "(?:python|yaml)"):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            (folder / name[1]).write_text(block)
