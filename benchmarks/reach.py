"""How many claims of kernel authors the prover settles with no hints: `python benchmarks/reach.py [NAME...]`."""

import sys
import time
from collections import Counter

from kernel_claims import CLAIMS, truth_of

from opsem.proofs import prove


def main() -> None:
    asked, settled, seconds = Counter(), Counter(), {}
    for name in sys.argv[1:] or CLAIMS:
        started = time.process_time()
        status = prove(CLAIMS[name], raise_exception=False).status
        seconds[name] = time.process_time() - started
        group = CLAIMS[name].function.__module__.rpartition(".")[2]
        asked[group] += 1
        settled[group] += status == truth_of(name)
        print(f"{status:8} {seconds[name]:5.1f} s  {name}", flush=True)
    print(*[f"{group}: {settled[group]} of {count}" for group, count in asked.items()], sep="\n")
    print(f"processor time: {sum(seconds.values()):.0f} s, and at most {max(seconds.values()):.1f} s for one")


if __name__ == "__main__":
    main()
