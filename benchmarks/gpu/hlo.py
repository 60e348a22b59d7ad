"""Counting the work in the text of a compiled program."""

import collections
import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_FREE = "parameter constant tuple get-tuple-element bitcast after-all opt-barrier add-dependency"
_COLLECTIVES = "all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def callees(self):
        return re.findall(r"%([\w.-]+)", self.attributes.partition(", metadata=")[0])


def count(text, period=math.inf):
    """Bytes, kernels, conditionals, loops, collectives, exchange and FLOPs, on one device.

    A conditional takes its costliest branch once in `period` steps, and else its cheapest. Bytes
    are the operands and results of each kernel, exchange is the bytes of each collective's result,
    and FLOPs are those of matrix products.
    """
    computations, entry = _parse(text)

    def total(name):
        body = computations[name]
        return sum((cost(x, body) for x in body.values()), collections.Counter())

    def cost(x, body):
        inner = [name for name in x.callees() if name in computations]
        if x.opcode in _FREE.split() or x.opcode.endswith("-done"):
            return collections.Counter()
        if x.opcode == "conditional":
            cheap, *_, costly = sorted(map(total, inner), key=lambda c: c["bytes"])
            mean = {k: cheap[k] + (costly[k] - cheap[k]) / period for k in cheap | costly}
            control = {k: cheap[k] + costly[k] for k in ("conditionals", "loops")}
            return collections.Counter(mean | control) + collections.Counter(conditionals=1)
        if x.opcode == "while":
            trips = re.search(r'known_trip_count":{"n":"(\d+)', x.attributes)
            once, n = sum(map(total, inner), collections.Counter()), int(trips[1]) if trips else 1
            work = {k: v if k in ("conditionals", "loops") else n * v for k, v in once.items()}
            return collections.Counter(work) + collections.Counter(loops=1)
        if x.opcode in ("call", "async-start"):
            return total(inner[0])
        if x.opcode.startswith(_COLLECTIVES):
            # The result of an asynchronous start may hold its operands too.
            done = [y for y in body.values() if y.opcode.endswith("-done")]
            result = next((y for y in done if body[y.operands[0]] is x), x)
            return collections.Counter(collectives=1, exchange=_bytes(result.shape))
        fused = computations[inner[0]] if x.opcode == "fusion" else None
        reads = _fused_reads(fused) if fused else sum(_bytes(body[k].shape) for k in x.operands)
        flops = sum(_flops(y, fused) for y in fused.values()) if fused else _flops(x, body)
        return collections.Counter(kernels=1, bytes=reads + _written(x, fused), flops=flops)

    return total(entry)


def _parse(text):
    computations, entry, body = {}, None, {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            body = computations[head[2]] = {}
            entry = head[2] if head[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = found.groups("")
            body[name] = Instruction(shape, opcode, re.findall(r"%([\w.-]+)", operands), attributes)
    return computations, entry


def _arrays(shape):
    for dtype, sides in _ARRAY.findall(shape):
        bits = 8 if dtype == "pred" else int(re.search(r"\d+", dtype)[0])
        yield bits / 8, [int(side) for side in sides.split(",") if side]


def _bytes(shape):
    return sum(size * math.prod(sides) for size, sides in _arrays(shape))


def _fused_reads(fused):
    """A fusion reads all of each parameter, unless it only slices it or updates it in place."""

    def read(name):
        users = [(k, x) for k, x in fused.items() if name in x.operands]
        return min(_bytes(fused[name].shape), sum(read_by(name, *user) for user in users))

    def read_by(name, key, user):
        if user.opcode == "bitcast":
            return read(key) or _bytes(user.shape)
        if user.operands[0] == name and user.opcode in ("slice", "dynamic-slice", "gather"):
            return _bytes(user.shape)
        is_in_place = user.opcode == "dynamic-update-slice" and user.operands[0] == name
        return 0 if is_in_place else math.inf

    return sum(read(name) for name, x in fused.items() if x.opcode == "parameter")


def _written(x, fused):
    if x.opcode == "custom-call" and x.shape.startswith("("):
        # A library call's last result is its scratch space.
        return sum(size * math.prod(sides) for size, sides in list(_arrays(x.shape))[:-1])
    updates = [y for y in (fused or {}).values() if y.opcode == "dynamic-update-slice"]
    kept = sum(_bytes(y.shape) - _bytes(fused[y.operands[1]].shape) for y in updates)
    return max(_bytes(x.shape) - kept, 0)


def _flops(x, body):
    axes = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)(.*?)[}\]]', x.attributes)
    if not axes:
        return 0
    (_, result), *_ = _arrays(x.shape)
    ((_, left),) = _arrays(body[x.operands[0]].shape)
    return 2 * math.prod(result) * math.prod(left[int(a)] for a in re.findall(r"\d+", axes[1]))
