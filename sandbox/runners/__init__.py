"""The probe: counts pytest's and unittest's tests from inside a check, and tells the host what it saw.

It is copied to a temp folder on PYTHONPATH and runs under the user's Python, 3.8 or later, so it uses
the standard library only. `supervisor/contract/sessions.py` reads what it writes.
"""
