"""How the ranks and machines of a group meet, send heartbeats, and agree on why the group has failed."""
