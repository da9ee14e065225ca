"""llm.c's multiple-choice files."""

import struct


def write_questions(path, questions):
    """Each question is its context, its endings and the index of the right one."""
    records = []
    for index, (context, endings, answer) in enumerate(questions):
        body = [word for tokens in (context, *endings) for word in (len(tokens), *tokens)]
        words = [65535, 2 * (5 + len(body)), index, answer, len(endings), *body]
        records.append(struct.pack(f"<{len(words)}H", *words))
    header = struct.pack("<4i1008x", 20240522, 1, len(records), max(map(len, records), default=0))
    path.write_bytes(header + b"".join(records))
    return path
