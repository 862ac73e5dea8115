"""Stream the rows of a matrix to the workers, and check their column sums against NumPy.

cd examples/minibatches && platoon-launcher sum -D cpu cpu
"""

import sys
import threading

import numpy as np

from channel import Controller


class SumController(Controller):
    def __init__(self, rows, batch, **options):
        super().__init__(**options)
        self.data = np.random.default_rng(0).normal(size=(rows, 8))
        self.batches = [self.data[start : start + batch] for start in range(0, rows, batch)]
        self.unclaimed = len(self.batches)
        self.total = np.zeros(8)

    def feed(self):
        for batch in self.batches:
            self.send_mb([batch])

    def handle_control(self, req, worker_id, req_info):
        if req == "next":
            self.unclaimed -= 1
            return "sum" if self.unclaimed >= 0 else "stop"
        print(f"worker {worker_id} summed {req_info['rows']} rows")
        self.total += req_info["total"]


if __name__ == "__main__":
    parser = Controller.default_parser()
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--batch", type=int, default=300)
    args = parser.parse_args()
    controller = SumController(args.rows, args.batch, **Controller.default_arguments(args))
    threading.Thread(target=controller.feed).start()
    code = controller.serve()
    if code == 0:
        np.testing.assert_allclose(controller.total, controller.data.sum(axis=0), atol=1e-9)
        print("The sums equal NumPy's.")
    sys.exit(code)
