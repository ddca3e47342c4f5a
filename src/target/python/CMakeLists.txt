memprobe_share(python pin_batch.py watch.py unset.py)
