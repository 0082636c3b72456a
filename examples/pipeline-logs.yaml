# Deletes old logs on the edge nodes with the label region=north, 20 at a time.
# The nodes need `edgecore run --allow-tasks`. Name folders of your own.
apiVersion: kubetether.io/v1alpha1
kind: Pipeline
metadata:
  name: clean-logs
spec:
  labelSelector:
    matchLabels: {region: north}
  concurrency: 20
  failureTolerate: "0.1"
  vars:
    dirs: [/var/log/till, /var/log/kiosk]
    days: 7
  tasks:
    - name: find the folders that this device has
      loop: "{{ dirs }}"
      module: {name: command, args: [test, -d, "{{ item }}"]}
      failedWhen: result.rc > 1
      register: found
    - name: delete old logs
      loop: "{{ found.results | selectattr('rc', 'eq', 0) | map(attribute='item') | list }}"
      module:
        name: command
        args: [find, "{{ item }}", -type, f, -name, "*.log*", -mtime, "+{{ days }}", -delete]
      onInterrupt: Retry  # it is safe to repeat after a power cut
