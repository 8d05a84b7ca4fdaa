groups:
  - name: accmon
    rules:
      - alert: AcceleratorLost
        expr: accmon_device_state{state=~"lost|unresponsive"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.kind }} {{ $labels.index }} is {{ $labels.state }}"

      - alert: AcceleratorFailing
        expr: accmon_device_state{state="failing"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.kind }} {{ $labels.index }} answers with errors; see `accmon doctor`"

      - alert: NewXid
        expr: increase(accmon_device_xid_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }}: GPU {{ $labels.index }} reported an Xid; see `accmon doctor`"

      - alert: JobHoldsAcceleratorIdle
        expr: accmon_job_idle_seconds > 1800
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.job_name }} of {{ $labels.user }} holds memory and does no work"

      # With no fresh readings there are no device series, and the rules above stay silent.
      - alert: AcceleratorsUnwatched
        expr: accmon_up == 0 or accmon_backend_state{state="failed", backend!="boinc"} or up{job="accmon"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.host $labels.instance }}: accmon has no readings"
