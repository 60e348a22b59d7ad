"""Follows each leaf through a transformation: what reaches it, and whether it moves or decays."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from gradtx.combinators.chain import Chain
from gradtx.combinators.conditional import conditionally_transform
from gradtx.combinators.counts import Counted
from gradtx.combinators.grafting import graft
from gradtx.combinators.partition import Partition, masked
from gradtx.combinators.sam import sam
from gradtx.combinators.sophia import scale_by_sophia
from gradtx.core.hyper import Hyper, Schedule, is_setting
from gradtx.core.layout import Layout
from gradtx.core.link import Link, Role
from gradtx.core.random import RandomRule
from gradtx.core.reach import reach, touched_by, unread
from gradtx.core.rule import Rule
from gradtx.core.scope import Scope
from gradtx.rules.decay import add_decayed_weights
from gradtx.rules.layerwise import fromage_step, scale_by_novograd
from gradtx.rules.parameters import averaged_sgd_step, keep_params_nonnegative
from gradtx.rules.rate_free import dadapt_step, prodigy_step
from gradtx.schedules import constant_schedule


class Answer(enum.IntEnum):
    """In this order, so that `max` means "or" and `min` means "and"."""

    NO = 0
    UNKNOWN = 1
    YES = 2


class Treatment(NamedTuple):
    """What has been done to one leaf's update so far."""

    rules: tuple[str, ...] = ()
    labels: tuple[Hashable, ...] = ()
    moves: Answer = Answer.YES
    decays: Answer = Answer.NO


Treatments = dict[int, Treatment]

_PLUMBING = Chain, Partition, masked, Counted
# These may put out something other than zero when their input is zero.
_SOURCES = RandomRule, keep_params_nonnegative


def treatments(tx: Link, scope: Scope) -> Treatments:
    """The treatment of each of the scope's members."""
    links = reach(tx, scope)
    untouched = dict.fromkeys(scope.members, Treatment())
    result = untouched | _follow(tx, scope.only(scope.members - unread(links)), untouched)
    for i in touched_by(links, Role.FREEZE):
        rules = (*result[i].rules, "freeze")
        result[i] = Treatment(rules, result[i].labels, moves=Answer.NO)
    return result


def _follow(link: Link, scope: Scope, before: Treatments) -> Treatments:
    """The treatments after `link`, for the members of its scope."""
    now = {i: before[i] for i in scope.members}
    touched = frozenset() if _is_unlisted(link) else link.touches(scope)
    for i in touched:
        now[i] = now[i]._replace(rules=(*now[i].rules, link.name))
    now = _follow_parts(link, scope, now)
    for i, decays in _adds_decay(link, scope.only(touched)).items():
        now[i] = now[i]._replace(moves=max(now[i].moves, decays), decays=max(now[i].decays, decays))
    return now | {i: _after_own_maths(link, now[i]) for i in touched}


def _is_unlisted(link: Link) -> bool:
    return isinstance(link, _PLUMBING) or link.role is Role.FREEZE or link.name.startswith("_")


def _follow_parts(link: Link, scope: Scope, given: Treatments) -> Treatments:
    now, outputs = dict(given), []
    for position, (part, inner) in enumerate(zip(link.parts, link.scopes(scope), strict=True)):
        if isinstance(link, Partition):
            label = link.groups[position]
            now |= {i: now[i]._replace(labels=(*now[i].labels, label)) for i in inner.members}
        if not isinstance(link, Chain | Partition):
            # The parts stand side by side, and each sees the link's own input.
            now = {i: now[i]._replace(moves=x.moves, decays=x.decays) for i, x in given.items()}
        if isinstance(link, sam) and link.opaque_mode:
            # Its parts get their gradients from `grad_fn`.
            now = {i: x._replace(moves=Answer.YES, decays=Answer.NO) for i, x in now.items()}
        is_joined = inner.layout is not scope.layout
        now = now | (_follow_joined if is_joined else _follow)(part, inner, now)
        outputs.append(now)
    for i in given if outputs else ():
        moves, decays = _output(link, given[i], [output[i] for output in outputs])
        now[i] = now[i]._replace(moves=moves, decays=min(moves, decays))
    return now


def _follow_joined(part: Link, inner: Scope, before: Treatments) -> Treatments:
    """Inside `flatten`, one vector stands for all leaves."""
    after = {x: _follow(part, inner, {0: x})[0] for x in set(before.values())}
    return {i: after[x] for i, x in before.items()}


def _output(link: Link, given: Treatment, parts: list[Treatment]) -> tuple[Answer, Answer]:
    """Whether a link's output moves and decays a leaf, from its input and its parts' outputs."""
    first, last = parts[0], parts[-1]
    match link:
        case graft():
            return min(first.moves, last.moves), first.decays
        case sam():
            return first.moves if link.opaque_mode else max(first.moves, last.moves), first.decays
        case conditionally_transform():
            return max(given.moves, first.moves), max(given.decays, first.decays)
        case scale_by_sophia():
            return given.moves, given.decays
    return last.moves, last.decays


def _after_own_maths(link: Link, treatment: Treatment) -> Treatment:
    if link.role is Role.ZERO:
        return treatment._replace(moves=Answer.NO, decays=Answer.NO)
    if isinstance(link, _SOURCES):
        return treatment._replace(moves=Answer.YES)
    if link.role is Role.UNKNOWN:
        return treatment._replace(moves=Answer.UNKNOWN)
    if _is_users_own(link):
        return treatment._replace(moves=max(treatment.moves, Answer.UNKNOWN))
    return treatment


def _is_users_own(link: Link) -> bool:
    return not type(link).__module__.startswith("gradtx.")


def _adds_decay(link: Link, scope: Scope) -> dict[int, Answer]:
    """For some members, whether the link itself pulls them towards zero."""
    match link:
        case add_decayed_weights() | scale_by_novograd():
            return _is_on(link.weight_decay, scope)
        case dadapt_step() | prodigy_step():
            mask = link.weight_decay_mask
            selected = scope if mask is None else scope.only(scope.masked(mask))
            return _is_on(link.weight_decay, selected)
        case averaged_sgd_step():
            return _is_on(link.lambd, scope)
        case fromage_step():
            return _is_on(link.learning_rate, scope)
    may_read_params = not isinstance(link, Rule) or link.needs_params
    is_opaque = link.role is Role.UNKNOWN or (_is_users_own(link) and may_read_params)
    return dict.fromkeys(scope.members if is_opaque else (), Answer.UNKNOWN)


def _is_on(value: Hyper, scope: Scope) -> dict[int, Answer]:
    settings = scope.layout.spread(Layout(value, is_setting), scope.members, scope.name)
    return {i: _is_nonzero(setting) for i, setting in settings.items()}


def _is_nonzero(setting: Hyper) -> Answer:
    if isinstance(setting, constant_schedule):
        setting = setting.value
    if isinstance(setting, jax.core.Tracer):
        return Answer.UNKNOWN
    return Answer.YES if isinstance(setting, Schedule) or np.asarray(setting).any() else Answer.NO
