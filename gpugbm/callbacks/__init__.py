"""What follows a fit on the client, which is the process that called `fit`.

monitor.py       receives each round from rank 0, keeps the model, and calls on the next three
event.py         runs the user's callbacks
progress_bar.py  draws a bar, or writes to the log
checkpoints.py   names, saves and loads checkpoints
value_digest.py  hashes parameters and users' functions, for a checkpoint's name
"""
