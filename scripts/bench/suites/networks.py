"""Whole networks on the model, against the sum of ACL's layers; and the layers of the files in --models."""

from collections.abc import Iterator
from pathlib import Path

import acl_tvm as acl
from bench import model, real_networks
from bench.cases import values_of
from bench.layers import layers_of, random_input
from bench.model_files import reference
from bench.suites import Options, Row

GOALS = {("mobilenet_v2", True): 2.0, ("mobilenet_v2", False): 1.1, ("resnet18", False): 1.15}
STEPS = 3  # by which an int8 network may differ from LiteRT's reference kernels


def run(options: Options) -> Iterator[Row]:
    files = sorted(options.models.glob("*.tflite")) if options.models else []
    distinct = {layer.name: layer for file in files for layer in layers_of(file)}
    yield from model.compare("layers of small networks", 2.0, distinct.values(), options)
    for file in files:
        if options.wants("small networks", file.name):
            yield from _whole("small networks", 2.0, file, options)
    for (name, int8), goal in GOALS.items():
        if options.wants(group := f"{name} {'int8' if int8 else 'float32'}", "whole"):
            yield from _whole(group, goal, real_networks.path(name, "tflite", int8), options)


def _whole(group: str, goal: float, file: Path, options: Options) -> Iterator[Row]:
    x, layers = random_input(file), list(layers_of(file))
    [expected] = reference(file, values_of(x))
    allowed = STEPS if expected.dtype == "int8" else 1e-4 * abs(expected).max()
    distinct = {layer.name: layer for layer in layers}
    for core in options.cores:
        costs = {name: model.run_acl(layer.fn, layer.inputs, core)[0] for name, layer in distinct.items()}
        each = [costs[layer.name] for layer in layers]
        # Each of ACL's layers starts with warm caches, which no layer of ours does; so misses are not compared.
        theirs = sum(cost.cycles for cost in each)
        cost, output = model.run_ours(acl.build(acl.from_tflite(file), target=core, threads=1), [x], core)
        if options.profile:
            print(cost.profile(0), "ACL:", sep="\n")
            print(*(f"{spent.cycles:19,}  {x.name}" for spent, x in zip(each, layers, strict=True)), sep="\n")
        error = abs(output.astype("float64") - expected).max()
        yield Row(
            group,
            file.name,
            f"model {core}",
            "ACL",
            cost.cycles,
            theirs,
            "cycles",
            goal,
            model.FLOOR,
            share=sum(layer.macs for layer in layers) / model.peak(core, x.dtype.name) / cost.cycles,
            problem=None if error <= allowed else f"off LiteRT's by {error:.3g}",
        )
