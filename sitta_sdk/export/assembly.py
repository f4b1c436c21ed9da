"""A program's stages as one ONNX graph, with `If` for its exits and `Loop` for its steps."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import fx

from sitta_sdk.engine.program import Exit, Loop, Program, Stage
from sitta_sdk.export.decompositions import with_whole_resizes
from sitta_sdk.export.graphs import OPSET, translated

Nodes = list[onnx.NodeProto]

STATUSES = ("adapted", "unchanged", "fallback")
# Values of the program are named after their nodes, which could clash with inputs and outputs.
_PREFIX = "value/"


class Assembly:
    """Every weight is stored once, whichever stages use it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._weights: dict[str, TensorProto] = {}
        self._numbers = itertools.count()

    def adaptation(self, nodes: Nodes, image: str) -> tuple[str, str]:
        """Add the program to `nodes`, and return the names of its logits and its status."""
        nodes.append(helper.make_node("Identity", [image], _names(self._program.inputs)))
        logits, status = self._parts(nodes, self._program.parts, [])
        return logits, status

    def inline(self, nodes: Nodes, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Add another graph to `nodes`, and return the names of its outputs."""
        graph = onnx.compose.add_prefix_graph(model.graph, f"{self._fresh()}/", inplace=True)
        outer = dict(zip((each.name for each in graph.input), inputs, strict=True))
        outer |= {weight.name: self._weight(nodes, weight) for weight in graph.initializer}
        _rename_inputs(graph, outer)
        nodes += graph.node
        return [outer.get(each.name, each.name) for each in graph.output]

    def model(self, nodes: Nodes, given: Any, outputs: dict[str, Any]) -> onnx.ModelProto:
        """`outputs` maps a value's name to the description under which it is given out."""
        nodes += [helper.make_node("Identity", [name], [out.name]) for name, out in outputs.items()]
        weights = list(self._weights.values())
        graph = helper.make_graph(nodes, "adaptation", [given], list(outputs.values()), weights)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="sitta-sdk")

    def _parts(self, nodes: Nodes, parts: Sequence[Exit | Loop], put_off: list[Exit]) -> list[str]:
        """The exits that save no work all answer with the source's logits, and share a branch."""
        has_stepped = False
        for index, part in enumerate(parts):
            if isinstance(part, Loop):
                self._loop(nodes, part)
                has_stepped = True
                continue
            self._share(nodes, part.test)
            put_off = [*put_off, part]
            if not (part.ending.fault or has_stepped):
                rest: Nodes = []
                answer = self._parts(rest, parts[index + 1 :], put_off[:-1])
                return self._leave_if(nodes, [part], put_off, rest, answer)
        last: Nodes = []
        ending = self._program.ending
        logits = self._stage(last, self._program.answer, [ending.logits])
        answer = [*logits, self._status(ending.status)]
        if put_off:
            return self._leave_if(nodes, put_off, put_off, last, answer)
        nodes += last
        return answer

    def _leave_if(
        self, nodes: Nodes, exits: list[Exit], passed: list[Exit], rest: Nodes, answer: list[str]
    ) -> list[str]:
        """Leave if one of `exits` holds, with the status of the first of `passed` that does."""
        condition = _name(exits[0].condition)
        for other in exits[1:]:
            condition = self._add(nodes, "Or", condition, _name(other.condition))
        leaving: Nodes = []
        (logits,) = self._stage(leaving, exits[-1].answer, [exits[-1].ending.logits])
        status = self._status(passed[-1].ending.status)
        for other in reversed(passed[:-1]):
            own = self._status(other.ending.status)
            status = self._add(leaving, "Where", _name(other.condition), own, status)
        outputs, kinds = [self._fresh(), self._fresh()], [TensorProto.FLOAT, TensorProto.INT64]
        branches: dict[str, Any] = {
            "then_branch": self._subgraph(leaving, [], [logits, status], kinds),
            "else_branch": self._subgraph(rest, [], answer, kinds),
        }
        nodes.append(helper.make_node("If", [condition], outputs, **branches))
        return outputs

    def _loop(self, nodes: Nodes, loop: Loop) -> None:
        states = loop.states
        self._share(nodes, loop.entry)
        carried = {node: self._fresh() for node in states.before_step}
        kinds = [TensorProto.BOOL, *map(_kind, states.before_step)]
        body: Nodes = []
        stepped = self._stage(body, loop.body, states.after_step, carried)
        go_on = self._fresh()
        names = [self._fresh(), go_on, *carried.values()]
        shapes: list[Any] = [[], [], *(node.meta["val"].shape for node in carried)]
        inputs = list(
            map(helper.make_tensor_value_info, names, [TensorProto.INT64, *kinds], shapes)
        )
        graph = self._subgraph(body, inputs, [go_on, *stepped], kinds)
        count, always = (self._constant(value) for value in (states.count, True))
        given = [count, always, *_names(states.before_step)]
        nodes.append(helper.make_node("Loop", given, _names(states.after_loop), body=graph))

    def _share(self, nodes: Nodes, stage: Stage) -> None:
        """Run a stage whose outputs later ones read."""
        new = [node for node in stage.outputs if node not in stage.inputs]
        for node, name in zip(new, self._stage(nodes, stage, new), strict=True):
            nodes.append(helper.make_node("Identity", [name], [_name(node)]))

    def _stage(
        self,
        nodes: Nodes,
        stage: Stage,
        wanted: list[Any],
        carried: dict[fx.Node, str] | None = None,
    ) -> list[str]:
        if all(node in stage.inputs for node in wanted):
            return _names(wanted)
        fakes = [node.meta["val"] for node in stage.inputs]
        examples = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in fakes
        ]
        module = self._program.module(Stage(stage.nodes, stage.inputs, wanted))
        inputs = [(carried or {}).get(node, _name(node)) for node in stage.inputs]
        return self.inline(nodes, translated(with_whole_resizes(module), examples), inputs)

    def _subgraph(
        self, nodes: Nodes, inputs: list[Any], outputs: list[str], kinds: Sequence[int]
    ) -> onnx.GraphProto:
        # A subgraph may not give out a value of the graph around it directly.
        own = [self._add(nodes, "Identity", name) for name in outputs]
        described = [
            helper.make_tensor_value_info(*pair, None) for pair in zip(own, kinds, strict=True)
        ]
        return helper.make_graph(nodes, self._fresh(), inputs, described)

    def _add(self, nodes: Nodes, operator: str, *inputs: str) -> str:
        nodes.append(helper.make_node(operator, inputs, [output := self._fresh()]))
        return output

    def _status(self, status: str) -> str:
        return self._constant(STATUSES.index(status))

    def _constant(self, value: int | bool) -> str:
        return self._stored(np.array(value, bool if isinstance(value, bool) else np.int64))

    def _weight(self, nodes: Nodes, weight: TensorProto) -> str:
        """onnxruntime takes its fast convolutions only for kernels of the same subgraph.

        So a kernel is stored flat, and loading folds each reshape into such a constant.
        """
        array = numpy_helper.to_array(weight)
        if array.ndim != 4:
            return self._stored(array)
        shape = np.array(array.shape, np.int64)
        return self._add(nodes, "Reshape", self._stored(array.ravel()), self._stored(shape))

    def _stored(self, array: np.ndarray) -> str:
        content = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        name = f"weight/{content.hexdigest()[:20]}"
        if name not in self._weights:
            self._weights[name] = numpy_helper.from_array(array, name)
        return name

    def _fresh(self) -> str:
        return f"part{next(self._numbers)}"


def _name(node: fx.Node) -> str:
    return _PREFIX + node.name


def _names(nodes: Sequence[fx.Node]) -> list[str]:
    return list(map(_name, nodes))


def _kind(node: fx.Node) -> int:
    dtype = torch.empty((), dtype=node.meta["val"].dtype).numpy().dtype
    return helper.np_dtype_to_tensor_dtype(dtype)


def _rename_inputs(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            _rename_inputs(attribute.g, names)
