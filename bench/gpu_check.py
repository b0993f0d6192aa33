"""Everything that only a card can show, in one command. Needs torch, numpy and psutil; uses any peer that is there.

    python bench/gpu_check.py [--device cuda:0] [--device-budget 1536MiB]

With --device cpu the same steps run on the CPU, with the two device faults simulated. Exits with 1 if a check fails.
"""

import argparse
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[1:1] = [str(ROOT / folder) for folder in ("core", "workers", "tests")]  # so that nothing need be installed

from gpu import conformance, pool_checks, speed  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--device-budget", default="1536MiB")
    parser.add_argument("--lengths", type=int, default=3000, help="different lengths sent to each engine")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    device = "cuda:0" if options.device == "cuda" else options.device

    results = {}

    def report(name, result):
        results[name] = result
        print(name, json.dumps(result), flush=True)

    # The pools come first: the driver's figures are for the whole card, so this process must not be using it yet.
    usable = []
    for engine in ("kaldifeat", "torch", "triton"):
        report(f"{engine}: pool", result := pool_checks.run(engine, device, options.device_budget, options.lengths))
        usable += [engine] * ("unavailable" not in result)
    for engine in usable:
        report(f"{engine}: conformance", conformance.run(engine, device))
    report("speed", speed.run(usable, device))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    failed = [name for name, result in results.items() if result.get("passed") is False]
    failed += ["torch: unavailable"] * ("torch" not in usable)
    print(f"FAILED: {', '.join(failed)}" if failed else "All checks passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
