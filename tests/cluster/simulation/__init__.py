"""A deterministic simulation of a cluster that fails. `docs/failures.md` says how to run it.

The production code runs as it is, from the estimator down to the packets of an allreduce, on
stand-ins for the machines and for Dask. In the order in which they build on each other:

    world       the virtual clock, and processes whose threads and event loops run one at a time
    network     sockets, the links between hosts, and Dask's comms and remote calls
    scheduler   Dask's scheduler,
    worker      its workers and their nannies,
    client      and its client
    seams       puts all of these in place of the real ones
    workloads   what the user runs, and the local result that it must equal
    faults      what may go wrong, and when
    run         one seed's run, and the invariants
"""
