# Watch and explain, but change nothing: no restart, no kill for a hang, the script's own timeouts and files.
max_restarts: 0
warm_restart: off
hang_timeout: off
extend_timeouts: false
protect_checkpoints: false
restart_before_oom: false
max_requeues: 0
