"""How long jobs took to end after faults.

A job's recovery is the time from a fault's end to the job's own, for every job that was accepted and unfinished at
the fault's end, whether or not the fault touched it. So it includes the wait behind the other jobs and any later
fault, and a job counts once for each fault that it lived through. Lost jobs have none.
"""

import numpy as np


def recoveries_s(faults, spans):
    return [end - fault.ended_at for fault in faults for start, end in spans if start <= fault.ended_at < end]


def fewest_in_flight(faults, spans):
    """The number of unfinished jobs that the least busy fault met."""
    return min((sum(start <= fault.struck_at < end for start, end in spans) for fault in faults), default=None)


def percentile(seconds, rank):
    return round(float(np.percentile(seconds, rank)), 1) if seconds else None


def table(faults, spans):
    """`lasted` is the longest such fault, and `resumed` the longest wait after one until the first job ended."""
    rows = [("fault", "count", "lasted_s", "resumed_s", "jobs", "recovery_p50_s", "recovery_p95_s")]
    for kind in sorted({fault.kind for fault in faults}):
        same = [fault for fault in faults if fault.kind == kind]
        lasted_s = percentile([fault.ended_at - fault.struck_at for fault in same], 100)
        resumed_s = percentile([min(each) for fault in same if (each := recoveries_s([fault], spans))], 100)
        seconds = recoveries_s(same, spans)
        rows.append((kind, len(same), lasted_s, resumed_s, len(seconds), *(percentile(seconds, n) for n in (50, 95))))
    return "\n".join(f"{name:<20}" + "".join(f"{cell!s:>16}" for cell in cells) for name, *cells in rows)
