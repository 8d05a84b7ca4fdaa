import os

# No test or benchmark may read the config of whoever runs it. A Machine has a HOME of its own.
os.environ["ACCMON_CONFIG"] = os.devnull
