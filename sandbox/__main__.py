"""Started as `python -IS <this folder> CONTROL_FD`."""

import os
import sys

# Last on the path: in a wheel our parent folder is the host's package, whose modules must shadow nothing.
sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

from sandbox.keeper import keep

keep(int(sys.argv[1]))
