"""The pytest plugin of memprobe. PYTEST_DONT_REWRITE"""
