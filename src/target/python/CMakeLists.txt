memprobe_share(python batch_view.py pin_batch.py watch.py unset.py)
