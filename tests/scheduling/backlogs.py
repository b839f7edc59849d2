"""Jobs and workers for tests of the policies, with no database.

The workers here make 100 tokens a second in batches of 10, and prefill is free. A request has 10
output tokens, so ten requests are one second of work.
"""

from collections import Counter

from scheduling.policy.backlog import OpenJob, Rules, TenantUsage
from scheduling.policy.capacity import Capacity
from scheduling.policy.dispatch import SchedulerState, plan
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import OpenRequests, at_limits

CAPACITY = Capacity(input=0, output=0.01, step=0.05, batch=10, margin=1, lone_output=0.055)
TENANTS = dict.fromkeys(range(4), TenantUsage())
DAY = 86_400
RULES = Rules()


def job(job_id, tenant_id, queued=1000, *, tokens=10, time_left=DAY, **fields):
    lengths = at_limits(OpenRequests(count=queued, limit=tokens, input=0, highest_limit=tokens))
    return OpenJob(
        id=job_id,
        tenant_id=tenant_id,
        time_left=time_left,
        queued=queued,
        mean_input=0,
        lengths=lengths,
        **fields,
    )


def granted(grants, field="job_id"):
    counts = Counter()
    for grant in grants:
        counts[getattr(grant, field)] += grant.count
    return counts


def grants_of(jobs, tenants=TENANTS, rules=RULES, room=120):
    workers = [WorkerLoad(id=n, slots=4, leased=0) for n in range(room // 6)]
    return plan(workers, jobs, tenants, SchedulerState(), CAPACITY, rules).grants
