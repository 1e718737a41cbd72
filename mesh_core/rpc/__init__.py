"""gRPC clients for the invoker and the registry, and code that their servers share."""

from mesh_core.settings import set_variables

# gRPC core reads this once, on import. By default it logs duplicates of the errors we report.
set_variables({"GRPC_VERBOSITY": "NONE"}, overwrite=False)
