# Whoever may write any Deployment can run a pod under any account. This policy limits the chart's account to the
# objects that cloudcore/controllers/apps/children.py builds for an EdgeApp.
#
# It sees an object after the cluster's mutating webhooks, so the lists of fields also have the harmless ones that
# those commonly add.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-apps.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [apps]
        apiVersions: ["*"]
        resources: [deployments]
        operations: [CREATE, UPDATE]
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [services]
        operations: [CREATE, UPDATE]
      - apiGroups: [networking.k8s.io]
        apiVersions: ["*"]
        resources: [ingresses]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
  variables:
    # The kind whose spec is written. cloudcore takes over the fields of an edited object before it repairs them,
    # and that write leaves the spec as it is.
    - name: written
      expression: >-
        object == null || (oldObject != null && dyn(object).spec == dyn(oldObject).spec) ? '' : request.kind.kind
    - name: spec
      expression: dyn(object).spec
    - name: pod
      expression: variables.spec.template.spec
    - name: selector
      expression: "{'kubetether.io/app': object.metadata.name}"
  validations:
    - expression: >-
        [object, oldObject].all(child, child == null || child.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.apiVersion.startsWith('kubetether.io/') && owner.kind == 'EdgeApp' && owner.name == child.metadata.name))
      reason: Forbidden
      message: cloudcore may write only objects that belong to an EdgeApp of the same name
    - expression: >-
        variables.written != 'Deployment' || (
          variables.pod.?serviceAccountName.orValue('default') == 'default'
          && !variables.pod.?automountServiceAccountToken.orValue(true))
      reason: Forbidden
      message: an EdgeApp's pods must have the default ServiceAccount, without its token
    - expression: >-
        variables.written != 'Deployment' || (
          variables.pod.?nodeSelector[?'node-role.kubernetes.io/edge'].orValue('absent') == ''
          && !has(variables.pod.nodeName))
      reason: Forbidden
      message: an EdgeApp's pods must select edge Nodes
    - expression: >-
        variables.written != 'Deployment' || (
          variables.pod.all(field, field in [
            'affinity', 'automountServiceAccountToken', 'containers', 'dnsConfig', 'dnsPolicy', 'enableServiceLinks',
            'imagePullSecrets', 'nodeSelector', 'restartPolicy', 'schedulerName', 'securityContext', 'serviceAccount',
            'serviceAccountName', 'terminationGracePeriodSeconds', 'tolerations', 'topologySpreadConstraints'])
          && variables.pod.containers.all(container,
            container.all(field, field in [
              'args', 'command', 'env', 'image', 'imagePullPolicy', 'livenessProbe', 'name', 'ports', 'readinessProbe',
              'resources', 'securityContext', 'startupProbe', 'terminationMessagePath', 'terminationMessagePolicy'])
            && container.?ports.orValue([]).all(port, !has(port.hostPort))))
      reason: Forbidden
      message: an EdgeApp's pods may have no volumes, no host access, and no other field that cloudcore does not set
    - expression: >-
        variables.written != 'Deployment' || ([variables.pod] + variables.pod.containers).all(part,
          !has(part.securityContext) || (
            part.securityContext.all(field, field in [
              'allowPrivilegeEscalation', 'capabilities', 'fsGroup', 'privileged', 'readOnlyRootFilesystem',
              'runAsGroup', 'runAsNonRoot', 'runAsUser', 'seccompProfile'])
            && !part.securityContext.?privileged.orValue(false)
            && !part.securityContext.?capabilities.?add.hasValue()))
      reason: Forbidden
      message: an EdgeApp's pods may have no added privileges
    - expression: >-
        variables.written != 'Service' || (
          variables.spec.type in ['ClusterIP', 'NodePort'] && !has(variables.spec.externalIPs)
          && variables.spec.?selector.orValue({}) == variables.selector)
      reason: Forbidden
      message: an EdgeApp's Service must be a ClusterIP or NodePort for the app's own pods
    - expression: >-
        variables.written != 'Ingress' || (
          variables.spec.all(field, field in ['ingressClassName', 'rules'])
          && variables.spec.rules.all(rule, rule.http.paths.all(path,
            path.path == '/' && path.backend.?service.?name.orValue('') == object.metadata.name)))
      reason: Forbidden
      message: an EdgeApp's Ingress may only route to the app's own Service
    # Some ingress controllers run what an annotation holds, with rights of their own.
    - expression: >-
        request.kind.kind != 'Ingress' || object == null || object.metadata.?annotations.orValue({}).all(key,
          key.startsWith('kubetether.io/')
          || (oldObject != null && oldObject.metadata.?annotations[?key] == object.metadata.annotations[?key]))
      reason: Forbidden
      message: cloudcore may set only kubetether's own annotations on an Ingress
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-apps.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-apps.kubetether.io
  validationActions: [Deny]
