"""Sum the minibatches that the controller sends. See sum_controller.py."""

import numpy as np
import pytensor
import pytensor.tensor as pt

from channel import Worker

worker = Worker()
batch = pt.dmatrix("batch")
total = pytensor.shared(np.zeros(8))
add = pytensor.function([batch], [], updates=[(total, total + batch.sum(axis=0))])

rows = 0
while worker.send_req("next") == "sum":
    (values,) = worker.recv_mb()
    add(values)
    rows += len(values)
worker.send_req("result", {"rows": rows, "total": total.get_value().tolist()})
worker.close()
