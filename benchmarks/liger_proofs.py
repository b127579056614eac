"""What `verify` proves of Liger's launchers: the forward pass with its reference, or with --backward both, with none.

python benchmarks/liger_proofs.py [--backward] [NAME ...]
"""

import statistics
import sys
import time

from liger_cases import cases

import opsem


def main(arguments):
    is_backward, names = "--backward" in arguments, [name for name in arguments if not name.startswith("--")]
    seconds, proofs = [], []
    for name, case in cases().items():
        if name in names or not names:
            options = {key: value for key, value in case.options.items() if key != "overwrites" or not is_backward}
            options["overwrites"] = [own for own in options.get("overwrites", ()) if not own.startswith("dy")]
            began = time.process_time()
            proof = opsem.verify(
                case.reference,
                case.kernel,
                example=case.example,
                gradients=is_backward,
                **options,
                save=None,
                raise_exception=False,
            )
            seconds.append(time.process_time() - began)
            proofs.append(proof)
            print(f"{name}: {proof.paths} paths, {seconds[-1]:.1f} s", flush=True)
            for goal in proof.goals.values():
                if goal.status != "proved":
                    print(f"  {goal}")
    is_safe = [
        all(proof.goals[goal].status == "proved" for goal in ("bounds", "races", "coverage")) for proof in proofs
    ]
    values = sum(proof.goals["value"].status == "proved" for proof in proofs)
    print(f"of {len(proofs)}: {sum(is_safe)} with bounds, races and coverage, {values} with values")
    print(f"CPU time: median {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
