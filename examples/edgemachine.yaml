# Keeps the node till-1, which must run with --allow-tasks, at one release of an app.
# Set version to "2.5" to upgrade it. Set it to "broken" to see `verify` fail and the upgrade roll back.
apiVersion: kubetether.io/v1alpha1
kind: EdgeMachine
metadata:
  name: till-1
spec:
  config:
    root: /opt/till
    version: "2.4"
  # There is no `update`, so these tasks also upgrade and roll back.
  create:
    - name: make room
      module: {name: command, args: [mkdir, -p, "{{ config.root }}/releases/{{ config.version }}"]}
    - name: install
      module:
        name: template
        args:
          dest: "{{ config.root }}/releases/{{ config.version }}/version"
          content: "{{ config.version }}\n"
          mode: "0644"
    - name: switch
      module: {name: command, args: [ln, -sfn, "releases/{{ config.version }}", "{{ config.root }}/current"]}
  verify:
    - name: health check
      module: {name: command, args: [grep, -Ex, "[0-9.]+", "{{ config.root }}/current/version"]}
  delete:
    - name: uninstall
      module: {name: command, args: [rm, -rf, "{{ config.root }}/releases", "{{ config.root }}/current"]}
