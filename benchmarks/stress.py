"""Threads, long runs, interrupts and large images: python benchmarks/stress.py [CASE ...]

Each case runs in a process of its own, and raises if the wrapper fails it. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import resource
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import results
import segmentation_models_pytorch as smp
import timing
import torch
from speed import calibrated, images, untrained

from sitta_sdk import TTASegmenter

CPU = torch.device("cpu")


def threads() -> str:
    model, batches = untrained("LR-ASPP", 5, CPU), [images(size=(96, 96), seed=n) for n in range(8)]
    wrappers = [TTASegmenter(model), TTASegmenter(model, "pl", steps=2)]
    bare, done = torch.no_grad()(lambda: model(batches[0])["out"]), threading.Event()

    def adapted(batch: torch.Tensor) -> torch.Tensor:
        return torch.cat([wrapper(batch)["out"] for wrapper in wrappers])

    def watch(expected: torch.Tensor) -> int:
        calls = 0
        while not done.is_set():
            assert torch.equal(bare(), expected)
            calls += 1
        return calls

    alone = list(map(adapted, batches))
    with ThreadPoolExecutor(9) as pool:
        watcher = pool.submit(watch, bare())
        try:
            assert all(map(torch.equal, pool.map(adapted, batches * 3), alone * 3))
        finally:
            done.set()
    return f"48 calls in 8 threads, beside {watcher.result()} of the bare model: all bit-equal"


def long_run() -> str:
    model, sizes = untrained("LR-ASPP", 5, CPU), []
    wrappers = [TTASegmenter(model), TTASegmenter(model, "pl", steps=1)]
    for call in range(1, 1001):
        wrappers[call % 2](images(size=(64, 64), seed=call))
        if call in (100, 1000):
            sizes.append(timing.process_megabytes())
    assert sizes[1] < sizes[0] + 20
    return f"{sizes[1] - sizes[0]:+.1f} MB between calls 100 and 1,000"


def interrupts() -> str:
    model, image = untrained("LR-ASPP", 5, CPU), images(size=(128, 128))
    segmenter, stopped = TTASegmenter(model, "pl"), 0
    expected, weights = (
        segmenter(image)["out"],
        [each.clone() for each in model.state_dict().values()],
    )
    seconds = timing.seconds_of(lambda: segmenter(image))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for moment in range(1, 21):
        stopped += 1
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds * moment / 25)
            segmenter(image)
            signal.setitimer(signal.ITIMER_REAL, 0)
            stopped -= 1
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        assert torch.equal(segmenter(image)["out"], expected)
    assert all(map(torch.equal, model.state_dict().values(), weights))
    return f"after each of {stopped} interrupts in mid-call, the next result was bit-equal"


def memory_cap() -> str:
    model, image = untrained("U-Net", 11, CPU), images(size=(1408, 1408))
    TTASegmenter(model, "pl", steps=1)(image[..., :256, :256])
    cap = int((timing.process_megabytes("VmData") + 1000) * 2**20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    try:
        TTASegmenter(model, "pl", steps=2)(image)
    except torch.OutOfMemoryError as error:
        assert "tile" in str(error)
    else:
        raise AssertionError("The cap is too high to test anything.")
    assert TTASegmenter(model, "pl", steps=2, tile=512)(image).isfinite().all()
    return (
        "`pl` on 1408×1408 within 1 GB more: the error names `tile`, and with it the call succeeds"
    )


def large_image() -> str:
    # A light decoder for the sake of time. It still gives its scores at full resolution.
    model = calibrated(lambda: smp.FPN("resnet18", 5, None, 32, 32, classes=11))
    image = images(size=(1000, 1000)).repeat(1, 1, 8, 8)
    assert TTASegmenter(model, "stats", tile=1024).adapt(image).mask.shape == (1, 8000, 8000)
    peak = timing.process_megabytes("VmHWM") * 2**20 / 1e9
    assert peak < 8
    return f"8000×8000, ResNet-18, 11 classes, `stats`, `tile=1024`: {peak:.1f} GB"


CASES = {case.__name__: case for case in (threads, long_run, interrupts, memory_cap, large_image)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    for name in parser.parse_args().cases or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcome = process.submit(CASES[name]).result()
        print(f"{name}: {outcome}", flush=True)
        results.update("stress", name, outcome)
