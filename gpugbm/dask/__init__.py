"""Training and prediction on a Dask cluster. What needs no Dask is in `gpugbm.cluster`.

A fit runs the ordinary `training.train` on each worker that has rows, and the client supervises.
Client and ranks talk through the scheduler; the ranks sum their histograms directly between them.

    client      estimators         the public classes; a fit's attempts loop in `cluster.recovery`
                launcher           one attempt: gives each worker its partitions, joins the results
                handle             a `Dataset`: has it binned, and runs attempts on its bins
                persisted_data     keeps the fit's blocks on the cluster
                rank_inputs        brings the blocks to the ranks, as their memory allows
                read_graph         makes one task of all that computes a lazy partition
                graph_runner       computes any other collection, with deadlines
                alignment          pairs the rows of y and the weights with those of X
                row_order          refuses rows that are in another order than X's
                supervisor         waits for the fit's turn, and watches the workers and the tasks
                attempt            starts one set of ranks, and answers them
                membership         which workers the fit may use, and which it leaves out
                resizing           ends an attempt when workers join or are retired
                scheduler_link     sends `scheduler_requests`, and outlasts a broken connection
                failure_detector   decides that a worker is lost, or that waiting is hopeless
                versions           refuses workers that run other source code than the client
                check              `check_cluster`
    scheduler   scheduler_plugin   answers the requests, and tells adaptive scaling what fits need
                fit_queue          whose turn it is, and the messages between client and ranks
                snapshot           tells the client who is alive, and where the blocks are
    worker      worker             the task that is one rank
                between_attempts   keeps a rank's cuts and scores for the fit's next attempt
                held_shards        keeps a `Dataset`'s bins between fits
                reading            the task that computes a lazy partition
                stored_block       keeps a lazy block of X in memory, or in a scratch file
                worker_memory      has Dask spill, to make room for the fit
                channel            the rank's line to the client, which carries `messages`
                connections        opens the rank's connections to the other ranks

`prediction` and `scoring` make ordinary Dask graphs, and start no rank. `board`, `rank` and
`recovery` are there only for the clients and the pickles of release 0.1.0.

This file imports nothing, so that the scheduler and the workers load only their own modules.
"""

# Where a client of any version finds this process's `SOURCE_DIGEST`. The name is kept here because
# every task of ours loads this file: a worker that loaded release 0.1.0 lacks it, even after an
# upgrade on disk.
DIGEST_MODULE = "gpugbm.dask.versions"
