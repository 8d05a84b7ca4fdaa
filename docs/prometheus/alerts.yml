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

      # Such as for uncorrected ECC errors. The two rules above have the rest.
      - alert: AcceleratorUnusable
        expr: |
          accmon_device_availability{availability="unusable"} == 1
          unless on (host, device) accmon_device_state{state=~"lost|unresponsive|failing"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.kind }} {{ $labels.index }} cannot take a job; see `accmon doctor`"

      # It begins at 85 and lasts from 80, so that a card that wavers around 85 does not flap.
      - alert: AcceleratorHot
        expr: |
          accmon_device_temperature_celsius >= 80
          and max_over_time(accmon_device_temperature_celsius[15m]) >= 85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.kind }} {{ $labels.index }} is at {{ $value }}°C"

      - alert: AcceleratorAllocatedUnused
        expr: accmon_device_availability{availability="allocated"} == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.kind }} {{ $labels.index }} is kept for a job that has not opened it"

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

      # A finding has already lasted for minutes. The rule above has `idle`.
      - alert: JobHasFinding
        expr: accmon_job_finding{finding!="idle"}
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.host }}: {{ $labels.job_name }} of {{ $labels.user }} has the finding {{ $labels.finding }}"

      # With no fresh readings there are no device series, and the rules above stay silent.
      - alert: AcceleratorsUnwatched
        expr: accmon_up == 0 or accmon_backend_state{state="failed", backend!="boinc"} or up{job="accmon"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.host $labels.instance }}: accmon has no readings"
