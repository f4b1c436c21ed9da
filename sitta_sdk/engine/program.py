"""A recorded adaptation, cut into straight stages between its exits and around its loop.

`torch.compile` and the ONNX export both start from this.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from sitta_sdk.adapters.containers import leaves
from sitta_sdk.engine.flow import Ending
from sitta_sdk.engine.recording import RecordedExit, RecordedLoop, Recording

_MOST_VALUES_WORTH_STORING = 1024


@dataclass(eq=False)
class Stage:
    """Operations that run together. `outputs` are those that a later stage, or the flow, reads."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node] = field(default_factory=list)


@dataclass(frozen=True)
class Exit:
    """Run `test`. If `condition` holds, run `answer` and end so."""

    test: Stage
    condition: fx.Node
    answer: Stage
    ending: Ending


@dataclass(frozen=True)
class Loop:
    """Run `entry`, which gives the first state, and then `body` for each step."""

    entry: Stage
    body: Stage
    states: RecordedLoop


class Program:
    """Run the `parts` in turn, then `answer`, and end with `ending`."""

    def __init__(self, recording: Recording) -> None:
        self._nodes = list(recording.module.graph.nodes)
        self._loops = [each for each in recording.events if isinstance(each, RecordedLoop)]
        self._constants, self._unstored = self._folded(recording.module)
        values = self._constants.values()
        self.generators = [value for value in values if isinstance(value, torch.Generator)]
        self.inputs = [node for node in self._nodes if node.op == "placeholder"]
        self._homes: dict[fx.Node, Stage | None] = dict.fromkeys(self.inputs)
        self.parts = [
            self._exit(each) if isinstance(each, RecordedExit) else self._loop(each)
            for each in recording.events
        ]
        self.ending = recording.ending
        self.answer = self._stage(leaves(self.ending, fx.Node), is_shared=False)

    def module(self, stage: Stage) -> fx.GraphModule:
        """A function from the stage's inputs to its outputs, holding the constants it needs."""
        graph, holder = fx.Graph(), torch.nn.Module()
        copies = {node: graph.placeholder(node.name) for node in stage.inputs}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                value = self._constants[node]
                store = holder.register_buffer if isinstance(value, Tensor) else holder.__setattr__
                store(f"constant_{node.name}", value)
                copies[node] = graph.get_attr(f"constant_{node.name}")
            return copies[node]

        for node in stage.nodes:
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].meta = {}
        graph.output(tuple(map(copy_of, stage.outputs)))
        graph.eliminate_dead_code()
        return fx.GraphModule(holder, graph).eval()

    def _exit(self, event: RecordedExit) -> Exit:
        test = self._stage([event.condition])
        answer = self._stage(leaves(event.ending, fx.Node), is_shared=False)
        return Exit(test, event.condition, answer, event.ending)

    def _loop(self, states: RecordedLoop) -> Loop:
        varying, has_begun = set(states.before_step), False
        for node in self._nodes:
            has_begun = has_begun or node in varying
            if (has_begun and _is_random(node)) or varying.intersection(node.all_input_nodes):
                varying.add(node)
        # What is the same in every step is computed once, before the first.
        needed = [node for node in self._missing(states.after_step) if node not in self._unstored]
        steady = [node for node in needed if node not in varying and not _is_tuple(node)]
        entry = self._stage(states.before_step, unseen=steady)
        body = self._stage(states.after_step, is_shared=False)
        self._homes |= dict.fromkeys(states.after_loop)
        return Loop(entry, body, states)

    def _stage(
        self, wanted: list[fx.Node], is_shared: bool = True, unseen: Iterable[fx.Node] = ()
    ) -> Stage:
        """The stage that computes what is still missing. Later ones may build on a shared one."""
        nodes = self._missing([*wanted, *unseen])
        read = [*(parent for node in nodes for parent in node.all_input_nodes), *wanted]
        stage = Stage(nodes, [node for node in dict.fromkeys(read) if node in self._homes])
        stage.outputs = list(dict.fromkeys(wanted))
        for node in stage.inputs:
            if (home := self._homes[node]) and node not in home.outputs:
                home.outputs.append(node)
        if is_shared:
            self._homes |= dict.fromkeys(nodes, stage)
        return stage

    def _missing(self, wanted: list[fx.Node]) -> list[fx.Node]:
        found, waiting = set(), list(wanted)
        while waiting:
            node = waiting.pop()
            if node not in found and node not in self._homes and node not in self._constants:
                found.add(node)
                # Only tensors pass between stages, so a tuple is unpacked where it is made.
                waiting += [*node.all_input_nodes, *(node.users if _is_tuple(node) else ())]
        return [node for node in self._nodes if node in found]

    def _folded(self, module: fx.GraphModule) -> tuple[dict[fx.Node, Any], set[fx.Node]]:
        """The values that depend on no image, such as the casts of the weights.

        The second part is those left for each stage to make, where a runtime can fold them itself.
        """
        states = {node for loop in self._loops for node in (*loop.before_step, *loop.after_loop)}
        values: dict[fx.Node, Any] = {}
        unstored: set[fx.Node] = set()
        for node in self._nodes:
            if node.op == "get_attr":
                value = getattr(module, str(node.target))
                values[node] = value.detach() if isinstance(value, Tensor) else value
            varies = (
                node in states or _is_random(node) or not values.keys() >= set(node.all_input_nodes)
            )
            if callable(node.target) and not varies:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                value = values[node] = node.target(*args, **kwargs)
                if _is_cheaper_to_make(node, value) or unstored.intersection(node.all_input_nodes):
                    unstored.add(node)
        stored = values.keys() - unstored
        return {node: values[node] for node in stored if node.users.keys() - stored}, unstored


def _is_tuple(node: fx.Node) -> bool:
    return any(user.target is operator.getitem for user in node.users)


def _is_random(node: fx.Node) -> bool:
    # Attention is tagged for its dropout, which eval mode turns off.
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and "attention" not in str(node.target)


def _is_cheaper_to_make(node: fx.Node, value: Any) -> bool:
    """Than to store: a large blank tensor, or a mirrored copy of a weight."""
    words = ("full", "zeros", "ones", "expand", "flip")
    return (
        any(word in str(node.target) for word in words)
        and value.numel() > _MOST_VALUES_WORTH_STORING
    )
