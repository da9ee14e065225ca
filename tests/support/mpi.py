"""Open MPI's launcher, kept to this machine's memory and loopback."""

TRANSPORTS = {
    "memory": ["--mca", "btl", "self,vader", "--mca", "btl_vader_single_copy_mechanism", "none"],
    "tcp": ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"],
}
LAUNCHER = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1"]
LAUNCHER += ["--mca", "oob_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "1"]
