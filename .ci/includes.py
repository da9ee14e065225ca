"""Refuses an include that goes against the order of the folders (docs/architecture.md): `includes.py FILE...`."""

import re
import sys
from pathlib import PurePosixPath

# A folder uses only those before it. A file counts for the longest of these that it lies in.
ORDER = """
    format/base format/layout format/io format/file format/view format/optimizer format/run
    format/foreign/common format/foreign/gguf format/foreign/torch format/foreign/hf format/foreign/llmc format/foreign
    format verify
    trainer/kernels trainer/model/conventions trainer/model trainer/text trainer/data trainer/infer trainer/train
    tools/convert tools/api tools/edit tools/why tools/report tools/bench tools/python tools/cli
""".split()  # noqa: SIM905
KERNELS_USE = ("format/base", "format/layout", "trainer/kernels")


def folder_of(path: str) -> str:
    folders = [folder for folder in ORDER if PurePosixPath(path).is_relative_to(folder)]
    return max(folders, key=len, default="")


def objection(source: str, header: str) -> str:
    ours, theirs = folder_of(source), folder_of(header)
    if not ours or not theirs or ".." in header:
        return "one of the two has no place in the order"
    if ORDER.index(theirs) > ORDER.index(ours):
        return f"{theirs} comes after {ours}"
    if ours == "trainer/kernels" and theirs not in KERNELS_USE:
        return "kernels know no file"
    formats = [folder for folder in {ours, theirs} if re.fullmatch("format/foreign/(?!common).+", folder)]
    if len(formats) == 2 and PurePosixPath(header).stem != PurePosixPath(theirs).name:
        return "a format uses another only through the header that has its name"
    return ""


def main(sources: list[str]) -> int:
    faults = 0
    for source in sources:
        with open(source, encoding="utf-8") as file:
            for header in re.findall(r'^\s*#\s*include\s*"(.+?)"', file.read(), re.MULTILINE):
                if why := objection(source, header):
                    print(f"{source} includes {header}, but {why}.")
                    faults += 1
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
