"""Made-up text whose structure a test can read back."""

import random

WORDS = """the a lazy dog quick fox jumps over river garden window morning yesterday remarkable understanding
walked spoke little house mountain beautiful unbelievable carefully and but of to in it was she he""".split()  # noqa: SIM905


def sentence(draws, document, number):
    """Begins with its own address, as in `D3 s17 the lazy dog.`"""
    return f"D{document} s{number} " + " ".join(draws.choices(WORDS, k=draws.randint(2, 9))) + "."


def document(index, sentences):
    draws = random.Random(index)
    return " ".join(sentence(draws, index, number) for number in range(sentences))


def write_documents(folder, documents, sentences):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(documents):
        (folder / f"{index:03d}.txt").write_text(document(index, sentences))
    return folder


def write_labelled(path, count, seed=0):
    """The label is whether `dog` or `fox` is in the text."""
    draws, rows = random.Random(seed), ["sentence\tlabel"]
    for _ in range(count):
        animal = draws.choice(["dog", "fox"])
        words = [*draws.choices(["the", "river", "garden", "walked", "little"], k=draws.randint(1, 6)), animal]
        draws.shuffle(words)
        rows.append(f"{' '.join(words)}\t{animal}")
    path.write_text("\n".join(rows) + "\n")
    return path
