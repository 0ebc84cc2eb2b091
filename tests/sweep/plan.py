"""The seeded choice of calls for one operator."""

import pickle
import random
from functools import partial

import torch

from tests.sweep.calls import Call
from tests.sweep.changes import Change, both, joint_changes, single_changes
from tests.sweep.guesses import Guesser
from tests.sweep.operators import ENUMERATIONS, resolve, type_of
from tests.sweep.recording import recorded

SAMPLES = 5  # valid calls that are changed


class Plan:
    """`effort` is the number of single changes for each parameter. Pairs and guesses get a third of that each."""

    def __init__(self, recordings, operator, seed, effort):
        self.recordings, self.operator, self.seed = recordings, operator, seed
        self.parameters = resolve(operator)._schema.arguments
        self.budget = effort * len(self.parameters)

    def _random(self, purpose):
        return random.Random(f"{self.seed} {self.operator} {purpose}")

    def recorded_calls(self):
        """Every recorded call, unchanged."""
        calls = recorded(self.recordings, self.operator)
        return {f"recorded {n}": Change((), "", partial(self._unpickled, call[2])) for n, call in enumerate(calls)}

    def candidates(self):
        """Calls that may be valid, the likeliest first: recorded, taken from another overload, and guessed."""
        calls = recorded(self.recordings, self.operator)
        made = {f"recorded {n}": partial(self._unpickled, calls[n][2]) for n in self._varied(calls)}
        for relative in () if calls else self._relatives():
            theirs = recorded(self.recordings, relative)
            made |= {f"{relative} {n}": partial(self._adapted, relative, theirs[n][2]) for n in self._varied(theirs)}
        guesses = range(self.budget // 3 if made else self.budget)
        return {name: Change((), "", make) for name, make in made.items()} | {
            f"guess {n}": Change(("guesses",), "", partial(self._guessed, n)) for n in guesses
        }

    def changes(self, samples):
        """Changes of the valid calls {name: Call}."""
        generator, singles, pairs, joint = self._random("changes"), [], [], []
        for name, call in samples.items():
            own = [*single_changes(call), *self._filled_in(call)]
            drawn = [generator.sample(own, 2) for _ in range(self.budget // 3 // len(samples) * (len(own) > 1))]
            singles += [(name, change) for change in own]
            pairs += [(name, both(one, other)) for one, other in drawn if one.arguments != other.arguments]
            joint += [(name, change) for change in joint_changes(call)]
        chosen = generator.sample(singles, min(self.budget, len(singles)))
        chosen += generator.sample(joint, min(self.budget // 8, len(joint))) + pairs
        return {f"{name}: {change.label}": change for name, change in chosen}

    def _varied(self, calls):
        """Indices of calls of different forms, with those that do some work first."""
        by_form = {}
        for index in self._random("samples").sample(range(len(calls)), len(calls)):
            form, smallest, _ = calls[index]
            by_form.setdefault((smallest == 0, form), index)
        return [index for _, index in sorted(by_form.items(), key=lambda item: item[0][0])][:SAMPLES]

    def _unpickled(self, data):
        return Call(self.operator, pickle.loads(data))

    def _guessed(self, number):
        return Guesser(self.operator, self._random(number)).call()

    def _relatives(self):
        """The overloads of which this may be the out=, in-place, copying or functional form."""
        packet = self.operator.partition(".")[0]
        stem = packet.removesuffix("_").removesuffix("_copy").removesuffix("_functional")
        own = {parameter.name for parameter in self.parameters if not parameter.is_out}
        paths = (path for name in {packet, stem, f"{stem}_"} for path in self.recordings.glob(f"*/{name}*"))
        names = sorted({path.name for path in paths if path.name.partition(".")[0] in (packet, stem, f"{stem}_")})
        return [name for name in names if {p.name for p in resolve(name)._schema.arguments} >= own][:2]

    def _adapted(self, relative, data):
        """Outputs are empty, and of the dtype of the first tensor unless their names say otherwise."""
        given = pickle.loads(data)
        guesser = Guesser(self.operator, self._random(relative))
        guesser.disorder, guesser.backend = 0, "CPU"
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        guesser.dtype = tensors[0].dtype if tensors and not tensors[0].is_quantized else torch.float32
        arguments = {p.name: given[p.name] for p in self.parameters if p.name in given}
        arguments = {name: v.detach() if isinstance(v, torch.Tensor) else v for name, v in arguments.items()}
        return Call(self.operator, arguments | {p.name: guesser.value(p) for p in self.parameters if p.is_out})

    def _filled_in(self, call):
        """Guesses for what the call leaves out."""
        for parameter in self.parameters:
            if call.arguments.get(parameter.name) is None and type_of(parameter) not in (*ENUMERATIONS, "Generator"):
                for n in range(4):
                    yield Change(
                        (parameter.name,), f"{parameter.name} guess {n}", partial(self._fill, call, parameter, n)
                    )

    def _fill(self, call, parameter, number):
        guesser = Guesser(self.operator, self._random(f"{parameter.name} {number}"))
        return call.replacing(**{parameter.name: guesser.value(parameter)})
