"""The workers' side of the KV connector, for the fake worker. Time is counted in steps."""

from types import SimpleNamespace

from minivllm.protocol.kv_transfer import KVReport


class FakeStores:
    """Each rank has a store of its own, and a block is right only once all have loaded it."""

    def __init__(self, delays):
        self.ranks = [SimpleNamespace(delay=d, kept={}, jobs=[]) for d in delays]
        self.now = self.num_loads = 0
        self.arrivals = {}

    def damage(self, every):
        """They are still found, and fail to load."""
        kept = self.ranks[-1].kept
        kept |= dict.fromkeys(list(kept)[::every])

    def before_forward(self, transfers, blocks):
        self.now += 1
        if transfers is None:
            return
        self.num_loads += len(transfers.loads)
        self.arrivals |= dict.fromkeys(transfers.loads, 0)
        for rank in self.ranks:
            if transfers.cancels:
                rank.jobs.clear()
            for key in transfers.dropped:
                rank.kept.pop(key, None)
            rank.kept |= {key: dict(blocks[block]) for block, key in transfers.evicted}
            rank.jobs += [(self.now + rank.delay, job) for job in transfers.lookups]
            rank.jobs += [(self.now + rank.delay, job) for job in transfers.loads]

    def after_forward(self, transfers, blocks):
        reports = []
        for rank in self.ranks if transfers else ():
            rank.kept |= {key: dict(blocks[block]) for block, key in transfers.used}
            reports.append(report := KVReport())
            while rank.jobs and rank.jobs[0][0] <= self.now:
                job = rank.jobs.pop(0)[1]
                if isinstance(job, tuple):
                    report.loaded[job[1]] = self._load(rank, *job, blocks)
                else:
                    found = [key for key in job.chain + job.others if key in rank.kept]
                    report.found[job.lookup_id] = found
        return reports

    def _load(self, rank, block, key, blocks):
        if (content := rank.kept.get(key)) is None:
            rank.kept.pop(key, None)
            blocks[block] = {}
            return False
        self.arrivals[block, key] += 1
        blocks[block] = dict(content) if self.arrivals[block, key] == len(self.ranks) else {}
        return True
