"""Restarts a job after a failure, on torchrun's elastic agent and its dynamic rendezvous.

Each node runs one launcher for the whole job. A *launch* is one start of the ranks. Between two launches:

1. The first launcher to see the launch end posts its `LaunchEnd`, and all stop their ranks (`agent.py`).
2. If a node has gone or come, the launchers meet again in torch's rendezvous (`group.py`). Its state is in a shared
   folder, so it does not end with the first node (`folder.py`).
3. Each launcher reports which others it can reach (`probe.py`), and one makes the next plan (`decide.py`).
4. The chosen nodes fork new ranks from a process that has already imported torch (`fork_server.py`).
"""
