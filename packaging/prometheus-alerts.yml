# Prometheus alert rules for Holdfast. Name this file under `rule_files`.
groups:
  - name: holdfast
    rules:
      - alert: HoldfastError
        expr: holdfast_findings{severity="error"} > 0
        # Long enough for `holdfast watch` to mend what it can.
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'Container networking on {{ $labels.instance }} has an error: {{ $labels.kind }}'
          description: Run `holdfast doctor` there for the cause and the fix.

      - alert: HoldfastWarning
        # A healthy host has these two after a reboot, or after a move from the reference plugins.
        expr: holdfast_findings{severity="warning", kind!~"dead|no-journal"} > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'Container networking on {{ $labels.instance }} has a warning: {{ $labels.kind }}'
          description: Run `holdfast doctor` there for the cause and the fix.

      - alert: HoldfastFailures
        expr: increase(holdfast_failures_total[15m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: ADDs or reclaims are failing on {{ $labels.instance }}
          description: Run `holdfast log --since 1h` there, and read the `fail` lines.

      - alert: HoldfastRepairsRecur
        # One firewall reload is many repairs, so this goes by how long they go on.
        expr: increase(holdfast_repairs_total[15m]) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Something keeps damaging container networking on {{ $labels.instance }}
          description: Run `holdfast log --since 1h` there. The `repair` lines say what was lost.

      - alert: HoldfastConntrackNearlyFull
        expr: holdfast_conntrack_entries / (holdfast_conntrack_entries_limit > 0) > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The conntrack table of {{ $labels.instance }} is {{ $value | humanizePercentage }} full
          description: When it is full, new connections are dropped. Raise net.netfilter.nf_conntrack_max.

      - alert: HoldfastWatchStalled
        # Raise this if `holdfast watch` has an --interval of more than 300.
        expr: time() - holdfast_watch_last_look_timestamp_seconds > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: holdfast watch has stopped looking on {{ $labels.instance }}
          description: It may not be healing, and the other metrics may be old. Run `systemctl status holdfast-watch` there.
