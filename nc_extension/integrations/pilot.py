"""LAMDA-PILOT, which is read just as PyCIL is.

with pilot.measuring("runs"):
    main.main()
"""

from nc_extension.integrations.pycil import attach, measuring

__all__ = ["attach", "measuring"]
