"""Holds workers to the promise that each record of new work is taken once, in whatever order.

The log cannot show this, because a request that is taken twice is dropped as a repeat. So it
watches what each core is given, and counts that when its transaction commits.
"""

from collections import defaultdict

from simulation.violation import require


class Takes:
    def __init__(self, simulation):
        self._simulation, self._log = simulation, simulation.log
        self._is_on = simulation.features.fairness  # or records are only taken in order
        self._taken = defaultdict(set)  # offsets, by topic and partition

    def watch(self, host):
        if not self._is_on:
            return
        core, node, uncut, cut_with = host.core, host.node, [], {}
        on_record, cut, recover, commit = core.on_record, node.cut, node.recover, host.commit

        def take(record, now, *, is_new_work, **options):
            is_taken = on_record(record, now, is_new_work=is_new_work, **options)
            if is_taken and is_new_work:
                uncut.append(record)
            return is_taken

        def cut_with_takes(now):
            transaction = cut(now)
            cut_with[transaction.number], uncut[:] = uncut[:], []
            return transaction

        def forget_and_recover(*arguments):
            uncut.clear()
            recover(*arguments)

        def count_and_commit(transaction):
            self._on_commit(host, transaction, cut_with.pop(transaction.number))
            return commit(transaction)

        core.on_record, node.cut = take, cut_with_takes
        node.recover, host.commit = forget_and_recover, count_and_commit

    def _on_commit(self, host, transaction, records):
        for record in records:
            taken = self._taken[record.place]
            require(record.offset not in taken, record.place, record.offset, "is taken twice")
            taken.add(record.offset)
        for place, offset in transaction.offsets.items():
            if host.core.is_new_work(place.topic):
                passed = set(range(offset)) - self._taken[place]
                require(not passed, place, "is committed past", passed, "which nobody took")
        for place in transaction.ahead:
            lane = place.topic.rpartition(".")[2]
            self._simulation.seen[f"commits with ranges taken ahead of .{lane}"] += 1
            self._simulation.faults.on_taken_ahead(host)

    def on_expired(self, topic, partition):
        self._taken.pop((topic, partition), None)

    def on_resized(self, service):
        """It has taken the requests that it committed past."""
        topic = self._log.topics.of(service, "requests")
        for number in range(self._log.partitions_of(service)):
            offset = self._log.committed.get((service, topic, number), 0)
            self._taken[topic, number] |= set(range(offset))

    def check_all_taken(self):
        for place, taken in self._taken.items() if self._is_on else ():
            left = set(range(len(self._log.partition(*place)))) - taken
            require(not left, "nobody takes", left, "of", place)
