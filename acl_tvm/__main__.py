import sys

from acl_tvm.cli import main

sys.exit(main())
