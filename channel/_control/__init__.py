"""The controller and its workers, over ZeroMQ. The controller is no rank of the MPI job."""
