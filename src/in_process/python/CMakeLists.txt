memprobe_share(python back_end.py batch_view.py call_words.py modes.py record.py list_imported.py list_tensors.py pin_batch.py watch.py unset.py
  liveness.py simulation.py)
