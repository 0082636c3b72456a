# cloudcore fills this in for each node. The policy in syncpolicy.yaml sends it to the nodes with region=north.
apiVersion: v1
kind: ConfigMap
metadata:
  name: receipt
  labels: {app: till}
  annotations:
    kubetether.io/template: "true"
data:
  header: "{{ node.name }}, in the {{ node.labels.region }}"
  # Quoted text is kept as it is, so the app gets its own template.
  footer.tmpl: "Thank you, {{ `{{ .Customer }}` }}"
