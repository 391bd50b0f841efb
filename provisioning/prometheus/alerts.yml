# Example alert rules for pdwatch. See docs/api.md.
groups:
  - name: pdwatch
    rules:
      # The alarms, unlike the condition, are still exported while their appliance is offline.
      - alert: MotorAct
        expr: sum by (device, asset, origin) (pdwatch_alarms{severity="act", shelved="false"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.asset }} ({{ $labels.device }}, {{ $labels.origin }}) has an Act alarm"
      - alert: MotorWatch
        expr: sum by (device, asset, origin) (pdwatch_alarms{severity="watch", shelved="false"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.asset }} ({{ $labels.device }}, {{ $labels.origin }}) has a Watch alarm"

      # This includes a failed scrape, which leaves no sample.
      - alert: FleetNotCollected
        expr: absent(pdwatch_collector_up == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No motor is monitored, because `host fleet` or its broker is unreachable
      # The other rules are inhibited meanwhile, so that an outage raises one alert.
      - alert: ApplianceDown
        expr: pdwatch_appliance_up == 0 and on () pdwatch_collector_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} ({{ $labels.origin }}) sends no readings"
      - alert: ApplianceFault
        expr: pdwatch_appliance_fault{fault!="motor_stopped"} and on (device) pdwatch_appliance_up == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} ({{ $labels.origin }}) has the fault {{ $labels.fault }}"
      - alert: MotorConditionUnknown
        expr: >-
          pdwatch_signal_degraded{signal="motor_condition", quality="bad", reason!="motor_stopped"}
          and on (device) pdwatch_appliance_up == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The condition of {{ $labels.asset }} ({{ $labels.device }}) is unknown: {{ $labels.reason }}"
