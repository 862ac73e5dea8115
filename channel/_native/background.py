"""Started collectives. A thread runs them in order, on a lane of their own.

A job owns copies of its arrays, so the rank may do as it likes until it waits.
"""

import ctypes

from channel._native.blocks import aligned, input_bytes, layout_of, output_bytes, part_of
from channel._native.collectives import collective, write_header
from channel._native.language import (
    acquire,
    address,
    as_call,
    as_lane,
    as_site,
    as_state,
    as_team,
    copy,
    external,
    free,
    helper,
    malloc,
    release,
    routine,
    state_address,
    view,
    zero,
)
from channel._native.waiting import pause
from channel._records import WORD, Call, Job, Kind, Lane, QueueEntry, Site, Status

_JOB_BYTES = ctypes.sizeof(Job)
_SITE_BYTES = ctypes.sizeof(Site)

_as_job = view(Job)
_as_entry = view(QueueEntry)
_sem_post = external("sem_post")
_sem_wait = external("sem_wait")


@helper
def _call_of(job: Job) -> Call:
    return as_call(address(job) + _JOB_BYTES + _SITE_BYTES)


@routine
def start(lane: Lane, site: Site, call: Call) -> int:
    """Queue a collective, and leave its job in the site."""
    state = as_state(state_address())
    team = as_team(site.team)
    fits = write_header(lane, site, call)
    frame = layout_of(call) + call.words * WORD - address(call)
    job = _as_job(malloc(_JOB_BYTES + _SITE_BYTES + frame))
    if not address(job):
        return Status.NO_MEMORY.value
    zero(job, _JOB_BYTES)
    copy(address(job) + _JOB_BYTES, site, _SITE_BYTES)
    copy(_call_of(job), call, frame)
    for index in range(call.parts):
        part = part_of(_call_of(job), index)
        n_in = input_bytes(site.kind, site.root, team, part) if fits else 0
        n_out = output_bytes(site.kind, site.root, team, part) if fits else 0
        in_place = site.kind == Kind.ALL_REDUCE or site.kind == Kind.REDUCE
        apart = 0 if in_place else aligned(n_in)
        table = aligned(max(n_in, apart + n_out))
        memory = malloc(table + (part.n_sizes + 1) * WORD)
        if not memory:
            return Status.NO_MEMORY.value
        copy(memory, part.src, n_in)
        part.src = memory
        part.dst = memory + apart
        if part.sizes:
            copy(memory + table, part.sizes, part.n_sizes * WORD)
            part.sizes = memory + table
    site.job = address(job)
    entry = _as_entry(malloc(2 * WORD))
    if not address(entry):
        return Status.NO_MEMORY.value
    entry.job = address(job)
    release(state.last_entry, entry)
    state.last_entry = address(entry)
    _sem_post(state.jobs_posted)
    return Status.OK.value


@routine
def finish(lane: Lane, site: Site, call: Call) -> int:
    """Wait for the site's job, and copy its results into the call."""
    job = _as_job(site.job)
    write_header(lane, site, call)
    background = as_lane(as_state(state_address()).background)
    tries = 0
    while not acquire(job):
        lane.flowing = background.flowing
        status = pause(lane, background.peer, tries)
        if status:
            return status
        tries += 1
    status = job.status
    team = as_team(site.team)
    for index in range(call.parts):
        part, own = part_of(call, index), part_of(_call_of(job), index)
        if status == Status.OK:
            size = (
                own.bytes
                if site.kind == Kind.REDUCE
                else output_bytes(site.kind, site.root, team, own)
            )
            copy(part.dst, own.dst, size)
        free(own.src)
    site.job = 0
    free(job)
    return status


@routine
def serve(first: int) -> int:
    """Run the queued jobs until the lane is cancelled. The caller does not hold the GIL."""
    state = as_state(state_address())
    lane = as_lane(state.background)
    entry = _as_entry(first)
    failure = Status.OK.value
    while True:
        if _sem_wait(state.jobs_posted) & 0xFFFFFFFF:  # Interrupted by a signal.
            continue
        if acquire(lane):
            return Status.OK.value
        following = acquire(entry)
        free(entry)
        entry = _as_entry(following)
        job = _as_job(entry.job)
        job.status = failure or collective(lane, as_site(address(job) + _JOB_BYTES), _call_of(job))
        if job.status != Status.MISMATCH:
            failure = job.status
        release(job, 1)
