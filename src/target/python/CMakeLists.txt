memprobe_share(python pin_batch.py)
