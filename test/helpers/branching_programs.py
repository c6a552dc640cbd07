"""Puts the steps of programs.py into branches and loops on data, and holds static=True against
eager code on them.

For a longer search than the tests make: make sweep-branches
"""

import contextlib
import copy
import random
import re
import sys

import comparison
import programs
import torch

CONDITIONS = [
    *["m.any()", "not m.any()", "k[0]", "m.sum() > 1", "y[0, 1] > 0", "(e.sum() == 1)"] * 2,
    *["len({rows})", "len({rows}) > 1", "{vector}.numel() == 0", "len({index}) == 1"],
    *["len({rows}) == len({vector})", "({rows} > 0).any()", "{dense}[1, 1].item() < 0"],
    *["m[0] and k[1]", "m.all() or k[2]", "1 <= len({index}) < 3", "bool(i[0] % 2)"],
]
SEQUENCES = {
    "value in {vector}[:2]": "value",
    "row in x[:2][m[:2]]": "row[0]",
    "turn in range(m[:2].sum())": "turn",
    "turn in range(min(len({rows}), 2))": "turn",
    "place in k[:2].nonzero()": "y[place[0], 0]",
    "place in torch.where(m[:2])[0].tolist()": "w[place, 1]",
    "turn, value in enumerate(i[:2][k[:2]])": "value * turn",
    "turn in range(2)": "turn",
}
# Each is fine only where its condition holds.
GUARDED = [
    ("(j := i + 3 * m).max() < 5", "y[j] + y.gather(0, j[:, None])"),
    ("n := m.sum()", "i // n"),
    ("len({vector})", "{same}.max() + {same}[0]"),
    ("len({rows}) >= 2", "{same}.topk(2, 0).values"),
    ("len({rows}) == len(x)", "{same} * y"),
    ("m.all()", "root"),
]
RESULTS = 3
LEFT_OUT = {2133: "rounding decides the gradient of the std of equal values, in eager code too"}


class State:
    def __init__(self, x):
        self.total, self.table = x.new_zeros(()), {"last": x.new_ones(())}


def folded(value):
    """One number that every element of `value` shows in, each with its own weight."""
    flat = value.reshape(-1).double()
    return (flat * torch.ones_like(flat).cumsum(0)).sum()


class Writer(programs.Writer):
    def __init__(self, seed, reads_everything):
        super().__init__(seed)
        self.reads_everything = reads_everything

    def filled(self, template):
        """No `except` clause catches an assert of static=True."""
        return super().filled(template.replace("largest_or_zero", "torch.sum"))

    def add(self, kind):
        name = super().add(kind)
        if name and self.reads_everything:
            self.write(f"extra = extra + folded({name})")
        return name

    @contextlib.contextmanager
    def block(self, head):
        self.write(head + ":")
        before, self.indent = (
            {kind: list(x) for kind, x in self.values.items()},
            self.indent + "    ",
        )
        yield
        self.values, self.indent = before, self.indent[:-4]

    def condition(self):
        return self.filled(self.chance.choice(CONDITIONS))

    def result(self):
        return f"r{self.chance.randrange(RESULTS)}_"

    def keep(self, text=None):
        kind = self.chance.choice(["small", "small", "rows", "vector", "dense"])
        text = text or self.expression(kind)
        self.write(f"{(name := self.result())} = {name} + folded({text})")

    def leave(self):
        results = ", ".join(f"r{each}_ * 1" for each in range(RESULTS))
        self.write(f"return {results}, extra, {self.values['dense'][-1]} + 0")

    def side(self):
        roll = self.chance.random()
        if roll < 0.4:
            self.keep()
        elif roll < 0.7:
            self.add(None)
        elif roll < 0.8:
            target = self.chance.choice(["state.total", "state.table['last']"])
            self.write(f"{target} = {target} + folded({self.expression('dense')})")
        else:
            self.chance.choice([self.branch, self.early_return, self.check, self.guarded])()

    def branch(self):
        with self.block(f"if {self.condition()}"):
            self.side()
        if self.chance.random() < 0.4:
            with self.block("else"):
                self.side()

    def choice(self):
        kind = self.chance.choice(["rows", "vector", "dense", "dense"])
        name = self.filled(f"{{{kind}}}")
        with self.block(f"if {self.condition()}"):
            text = (
                self.filled(f"{{{kind}}}") if self.chance.random() < 0.2 else self.expression(kind)
            )
            self.write(f"{name} = {text}")
        if self.chance.random() < 0.4:
            self.add(None)
        self.keep(name)

    def guarded(self):
        condition, text = self.chance.choice(GUARDED)
        if text == "root":
            self.write("root = (y * m[:, None]).abs().sqrt()")
        condition, text = self.filled(f"{condition}#{text}").split("#")
        with self.block(f"if {condition}"):
            self.keep(text)

    def early_return(self):
        with self.block(f"if {self.condition()}"):
            self.keep()
            self.leave()

    def check(self):
        condition = self.condition()
        if self.chance.random() < 0.5:
            self.write(f"assert ({condition}) or k.any(), 'a check'")
        else:
            with self.block(f"if ({condition}) and k[3]"):
                self.write("raise ValueError(f'a check of {len(x)} rows')")

    def loop(self):
        head, item = self.chance.choice(list(SEQUENCES.items()))
        with self.block(f"for {self.filled(head)}"):
            if self.chance.random() < 0.5:
                with self.block(
                    f"if {item} > 0 and k[4]" if self.chance.random() < 0.3 else "if k[1]"
                ):
                    self.write(self.chance.choice(["break", "continue"]))
            target = self.chance.choice([self.result(), self.values["dense"][-1] + "[0]"])
            self.write(f"{target} = {target} * 0.5 + {item}")

    def call(self):
        """A function with a branch, whose result may be None, and which may be a checkpoint."""
        gives_none, is_checkpoint = (self.chance.random() < 0.4 for _ in range(2))
        with self.block("def inner(x)"):
            self.values["dense"] = ["x"]
            reads, self.reads_everything = self.reads_everything, False
            with self.block(f"if {self.condition()}"):
                self.write(f"return folded({self.expression('small')})")
            self.write("return None" if gives_none and not is_checkpoint else "return x.sum()")
            self.reads_everything = reads
        argument = self.values["dense"][-1]
        call = "checkpoint(inner, {}, use_reentrant=False)" if is_checkpoint else "inner({})"
        self.write(f"found = {call.format(argument)}")
        with self.block("if found is not None"):
            self.keep("found")

    def under_a_mode(self):
        is_autocast = self.chance.random() < 0.7
        with self.block("with torch.autocast('cpu')" if is_autocast else "with torch.no_grad()"):
            with self.block(f"if {self.condition()}"):
                self.keep(self.filled("{dense}[m].float() @ w.float()"))
                if self.chance.random() < 0.5:
                    self.leave()
            self.keep("y.float() @ w.float()")
        self.keep("x.float() @ w.float()")


def source_of(seed, reads_everything=False):
    writer = Writer(seed, reads_everything)
    writer.write(" = ".join([*(f"r{each}_" for each in range(RESULTS)), "extra = x.new_zeros(())"]))
    forms = [writer.branch, writer.choice] * 3 + [writer.guarded, writer.early_return] * 2
    forms += [writer.check, writer.loop, writer.call, writer.call, writer.under_a_mode]
    if writer.chance.random() < 0.4:
        writer.add(writer.chance.choice(["rows", "vector", "dense"]))
    for _ in range(1 + (writer.chance.random() < 0.15)):
        writer.chance.choice(forms)()
    writer.leave()
    return "\n".join(["def program(x, y, w, i, m, k, e, state):", *writer.lines])


def without_what_is_skipped(source, arguments):
    """`source` with only the lines that eager code runs for these arguments."""
    executed = {1}

    def note_line(frame, event, _):
        if frame.f_code.co_filename == "<string>":
            executed.add(frame.f_lineno)
            return note_line

    function = programs.function_of(source, folded=folded)
    arguments = [x.detach().clone() if torch.is_tensor(x) else copy.deepcopy(x) for x in arguments]
    sys.settrace(note_line)
    try:
        function(*arguments)
    finally:
        sys.settrace(None)
    return "\n".join(
        line
        if number in executed or line.endswith("else:")
        else re.sub(r"\S.*", "if False:" if line.endswith(":") else "pass", line)
        for number, line in enumerate(source.splitlines(), 1)
    )


def verdict_on(source, calls, options):
    """An assumption of static=True may fail, but not for a side that is not taken."""
    function, asserted = programs.function_of(source, folded=folded), []

    def without_other_sides(arguments):
        pruned = programs.function_of(without_what_is_skipped(source, arguments), folded=folded)
        return comparison.verdict_on(pruned, [arguments], **options)

    try:
        verdict = comparison.verdict_on(function, calls, asserted=asserted, **options)
    except AssertionError as error:
        # The assumption has decided a branch, and a check there reports that it does not hold.
        call = re.match(r"call (\d): compiled code raises RuntimeError\('torchmask: ", str(error))
        if call and without_other_sides(calls[int(call[1])]) == comparison.ASSERTED:
            return comparison.ASSERTED
        raise
    if asserted:
        alone = without_other_sides(asserted[0])
        assert alone != comparison.PADDED, "an assumption fails on a side that is not taken"
    return verdict


def check(seed, backend="aot_eager"):
    """Raises AssertionError, or returns what became of the program."""
    if seed in LEFT_OUT:
        return f"left out: {LEFT_OUT[seed]}"
    chance, generator = random.Random(-seed - 1), torch.Generator().manual_seed(seed)
    trains, dynamic = chance.random() < 0.5, chance.random() < 0.06
    options = {"static": True, "backend": backend, "dynamic": dynamic or None}
    options |= {"capacity": 1.0} if chance.random() < 0.1 else {}
    calls = []
    for n, count in enumerate([2, 3, 1, 0, "all", 4]):
        # torch leaves topk's choice among NaNs open, and traces another gradient of a NaN in prod.
        poisoned = n == 1 and not re.search("topk|prod", source_of(seed))
        rows = programs.ROWS + dynamic * (n % 2)
        drawn = programs.draw_arguments(generator, count, rows, poisoned, trains)
        calls.append((*drawn, State(drawn[0].detach())))
    # Code whose result nothing reads is dropped with its errors, so a second try reads them all.
    for reads_everything in (False, True):
        source = source_of(seed, reads_everything)
        try:
            verdict = verdict_on(source, calls, options)
        except AssertionError as error:
            if reads_everything or "compiled code raises no error" not in str(error):
                raise AssertionError(f"{trains=}, {options}\n{source}\n{error}") from error
        else:
            return "loses an error of dead code" if reads_everything else verdict


if __name__ == "__main__":
    sys.exit(programs.main(check, __doc__))
