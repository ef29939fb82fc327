"""The product's own classes on a device, beside the same on the CPU.

A check takes the device's name and an empty folder, and yields an outcome and a sentence for each finding. It imports
its own libraries, so that a missing one skips only that check.
"""

import asyncio
from functools import partial

TARGET_SPEED = 2  # times that of sentence-transformers

# These are small because the CPU does half of each comparison.
COMPARED_PAIRS = 256
TRAINING_PAIRS = 1_024
PROMPTS = 16
INDEXED = 20_000


def all_checks(pairs):
    return {
        "embedder": embedder,
        "student": student,
        "local LLM": local_llm,
        "index": index,
        "speed of MiniLM": partial(speed, "MINILM", pairs),
        "speed of BERT-24": partial(speed, "BERT_24", max(1, pairs // 8)),
    }


def at_least(least, value, what):
    return "passed" if value >= least else "FAILED", f"{what} is {value:.4f}, and must be {least} or more"


def at_most(most, value, what):
    return "passed" if value <= most else "FAILED", f"{what} is {value:.4f}, and must be {most} or less"


def settings_with(**sections):
    """The defaults with these changes, whatever STREAMER_ variables are set."""
    import structlog

    from streamer.settings import Settings

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    return Settings.model_construct().changed(**sections)


def embedder(device, folder):
    import numpy as np

    from benchmarks import stand_ins
    from benchmarks.traffic import plain_pairs
    from streamer.embedding.encoder import Encoder

    model = stand_ins.embedder(stand_ins.MINILM, folder)
    pairs = plain_pairs(COMPARED_PAIRS)

    def encoder(device, precision):
        return Encoder(settings_with(embedder={"model": model, "device": device, "precision": precision}).embedder)

    on_cpu = encoder("cpu", "float32")
    expected = on_cpu.embed(pairs)
    # Random weights give all texts much the same vector. That part is taken out, or it would hide errors.
    common = expected.mean(axis=0)
    expected = expected - common
    for precision, least in (("float32", 0.999), ("auto", 0.98)):
        tried = encoder(device, precision)
        found = tried.embed(pairs) - common
        cosines = (found * expected).sum(axis=2) / np.linalg.norm(found, axis=2) / np.linalg.norm(expected, axis=2)
        yield at_least(least, cosines.min(), f"on {tried.hardware}, the lowest cosine to the CPU's vectors")
        if tried.fingerprint != on_cpu.fingerprint:
            yield "FAILED", f"on {tried.hardware}, the fingerprint is not the CPU's"


def student(device, folder):
    import numpy as np

    from benchmarks import stand_ins
    from benchmarks.traffic import plain_pairs
    from streamer.records.pairs import Pair
    from streamer.student.cross_encoder import CrossEncoders
    from streamer.student.network import Example

    model = stand_ins.student(stand_ins.MINILM, folder)
    # The rule to learn is that an ad which starts with three greens is relevant, and one with three reds is not.
    examples = [
        Example(Pair(pair.query, ("red ", "green ")[number % 2] * 3 + pair.ad), number % 2)
        for number, pair in enumerate(plain_pairs(TRAINING_PAIRS + COMPARED_PAIRS))
    ]
    unseen = [example.pair for example in examples[TRAINING_PAIRS:]]
    truth = np.array([example.target == 1 for example in examples[TRAINING_PAIRS:]])

    def students_on(device):
        return CrossEncoders(settings_with(student={"model": model}, embedder={"device": device}))

    def train(device):
        return students_on(device).train(examples[:TRAINING_PAIRS], lambda done, steps: None)

    def log_odds(weights, device):
        return students_on(device).load(weights).logits(unseen)[:, 0]

    weights = train(device)
    found = log_odds(weights, device)
    yield at_least(0.95, np.mean((found > 0) == truth), "its accuracy on a rule that it was taught")
    trained_on_cpu = log_odds(train("cpu"), "cpu")
    # Rounding sends two trainings different ways, so only their answers are compared.
    yield at_least(0.95, np.mean((found > 0) == (trained_on_cpu > 0)), "its agreement with one that the CPU trained")
    run_on_cpu = log_odds(weights, "cpu")
    yield at_most(0.5, np.abs(found - run_on_cpu).max(), "the widest gap in log-odds when the CPU runs it")


def local_llm(device, folder):
    import numpy as np

    from benchmarks import stand_ins
    from benchmarks.traffic import plain_pairs
    from streamer.llm.backend import make_backend
    from streamer.llm.prompt import wording_for

    model = stand_ins.llm(stand_ins.SMOLLM, folder)

    async def probabilities(device, precision):
        llm = {"backend": "local", "model": model, "precision": precision}
        settings = settings_with(llm=llm, embedder={"device": device})
        prompts = map(wording_for(settings).prompt, plain_pairs(PROMPTS))
        answers = await asyncio.gather(*map(make_backend(settings).ask, prompts))
        return np.array([answer.probability for answer in answers])

    expected = asyncio.run(probabilities("cpu", "float32"))
    for precision, most in (("float32", 0.001), ("auto", 0.015)):
        gap = np.abs(asyncio.run(probabilities(device, precision)) - expected).max()
        yield at_most(most, gap, f"with precision {precision}, the widest gap to the CPU's probabilities")


def index(device, folder):
    import numpy as np

    from benchmarks import stand_ins
    from streamer.evidence import index as indexes
    from streamer.evidence.gpu_copy import MOST_NEIGHBOURS

    number = indexes.gpu_number(device)
    if number is None:
        yield "skipped", "it needs a GPU, and FAISS's CUDA build (faiss-gpu)"
        return
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(100, stand_ins.MINILM.hidden_size))
    points = rng.choice(centres, INDEXED) + rng.normal(size=(INDEXED, centres.shape[1]))
    vectors = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    half = INDEXED // 2
    targets = vectors[:: INDEXED // 50]
    empty = {
        "exact": indexes.VectorIndex.exact(vectors.shape[1]),
        "approximate": indexes.VectorIndex.approximate(vectors, INDEXED),
    }
    for kind, on_cpu in empty.items():
        on_cpu.add(list(range(half)), vectors[:half])
        if kind == "approximate":
            on_cpu.tune(vectors[:200])
        on_cpu.save(folder / kind)
        tried = indexes.VectorIndex.load(folder / kind)
        tried.copy_to_gpu(number)
        for one in (on_cpu, tried):
            one.add(list(range(half, INDEXED)), vectors[half:])
        for count in (16, MOST_NEIGHBOURS, MOST_NEIGHBOURS + 1):
            both = zip(tried.search(targets, count), on_cpu.search(targets, count), strict=True)
            shared = np.mean([len(set(found) & set(expected)) / len(expected) for found, expected in both])
            if not tried.on_gpu:
                yield "FAILED", f"{kind}, the GPU could not serve it. A worker would go on with the CPU"
                break
            yield at_least(0.98, shared, f"{kind}, the share of the CPU's {count} neighbours that it finds")


def speed(shape, count, device, folder):
    from benchmarks import embedding, stand_ins
    from benchmarks.traffic import plain_pairs
    from streamer.embedding.encoder import Encoder
    from streamer.embedding.hardware import release_memory

    model = stand_ins.embedder(getattr(stand_ins, shape), folder)
    encoder = Encoder(settings_with(embedder={"model": model, "device": device}).embedder)
    pairs = plain_pairs(count)
    ours = embedding.our_rate(encoder, pairs)
    yield "measured", f"{ours:,.0f} pairs a second on {encoder.hardware}"
    if not embedding.peer_python():
        yield "skipped", "sentence_transformers is not installed"
        return
    release_memory()
    theirs, precision, batch_size = embedding.peer_at_its_best(model, encoder.device, pairs)
    yield "measured", f"{theirs:,.0f} by sentence-transformers at its best: {precision}, in batches of {batch_size}"
    verdict = "met" if ours >= TARGET_SPEED * theirs else "MISSED"
    yield "measured", f"{ours / theirs:.2f} times its speed. The target of {TARGET_SPEED} times is {verdict}"
