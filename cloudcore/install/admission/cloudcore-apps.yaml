# Whoever may write any Deployment can run a pod under any account. This policy limits the chart's account to the
# objects that cloudcore/controllers/apps/children.py builds for an EdgeApp.
#
# It sees an object after the cluster's mutating webhooks, so the lists of fields also have the harmless ones that
# those commonly add. Each has a second list, of fields that an update may keep but not set. An update can bring a new
# image, so no field on it may lead to the host or to another account's token.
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
    # and that write leaves the spec as it is. A Deployment that keeps its template makes no new kind of pod.
    - name: written
      expression: >-
        object == null || (oldObject != null && (request.kind.kind == 'Deployment'
          ? dyn(object).spec.template == dyn(oldObject).spec.template
          : dyn(object).spec == dyn(oldObject).spec)) ? '' : request.kind.kind
    - name: spec
      expression: dyn(object).spec
    - name: pod
      expression: variables.spec.template.spec
    - name: containers
      expression: dyn(variables.pod.containers + variables.pod.?initContainers.orValue([]))
    - name: oldPod
      expression: "oldObject == null ? dyn({}) : dyn(oldObject).spec.template.spec"
    # The pod and its containers. Only the pod has no name.
    - name: oldParts
      expression: >-
        dyn([variables.oldPod] + variables.oldPod.?containers.orValue([]) + variables.oldPod.?initContainers.orValue([]))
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
          variables.pod.all(field,
            field in [
              'affinity', 'automountServiceAccountToken', 'containers', 'dnsConfig', 'dnsPolicy', 'enableServiceLinks',
              'imagePullSecrets', 'nodeSelector', 'os', 'preemptionPolicy', 'priority', 'priorityClassName',
              'restartPolicy', 'schedulerName', 'schedulingGates', 'securityContext', 'serviceAccount',
              'serviceAccountName', 'terminationGracePeriodSeconds', 'tolerations', 'topologySpreadConstraints']
            || (field in [
              'hostAliases', 'hostUsers', 'initContainers', 'overhead', 'readinessGates', 'resources',
              'runtimeClassName', 'shareProcessNamespace', 'volumes']
              && variables.oldPod[?field] == variables.pod[?field]))
          && variables.pod.?volumes.orValue([]).all(volume,
            volume.all(field, field in ['configMap', 'downwardAPI', 'emptyDir', 'name']))
          && variables.containers.all(container,
            container.all(field,
              field in [
                'args', 'command', 'env', 'image', 'imagePullPolicy', 'livenessProbe', 'name', 'ports',
                'readinessProbe', 'resources', 'securityContext', 'startupProbe', 'terminationMessagePath',
                'terminationMessagePolicy']
              || (field in ['envFrom', 'lifecycle', 'resizePolicy', 'restartPolicy', 'volumeMounts', 'workingDir']
                && variables.oldParts.exists(old, old.?name == container.?name && old[?field] == container[?field])))
            && container.?ports.orValue([]).all(port, !has(port.hostPort))))
      reason: Forbidden
      message: an EdgeApp's pods may have no new volumes, no host access, and no other field that cloudcore does not set
    # The AppArmor and SELinux values are those that Pod Security's baseline level allows.
    - expression: >-
        variables.written != 'Deployment' || ([variables.pod] + variables.containers).all(part,
          !has(part.securityContext) || (
            part.securityContext.all(field,
              field in [
                'allowPrivilegeEscalation', 'capabilities', 'fsGroup', 'privileged', 'readOnlyRootFilesystem',
                'runAsGroup', 'runAsNonRoot', 'runAsUser', 'seccompProfile']
              || (field in [
                'appArmorProfile', 'fsGroupChangePolicy', 'seLinuxOptions', 'supplementalGroups',
                'supplementalGroupsPolicy']
                && variables.oldParts.exists(old,
                  old.?name == part.?name && old.?securityContext[?field] == part.securityContext[?field])))
            && part.securityContext.?appArmorProfile.?type.orValue('') != 'Unconfined'
            && part.securityContext.?seLinuxOptions.orValue({}).all(field, field in ['level', 'type'])
            && part.securityContext.?seLinuxOptions.?type.orValue('') in [
              '', 'container_t', 'container_init_t', 'container_kvm_t', 'container_engine_t']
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
    # Some ingress controllers run what an annotation holds, with rights of their own, and external-dns publishes
    # the host name in one. GKE gives new Services the annotation that is allowed here.
    - expression: >-
        request.kind.kind == 'Deployment' || object == null || object.metadata.?annotations.orValue({}).all(key,
          key.startsWith('kubetether.io/')
          || (key == 'cloud.google.com/neg' && object.metadata.annotations[key].replace(' ', '') == '{"ingress":true}')
          || (oldObject != null && oldObject.metadata.?annotations[?key] == object.metadata.annotations[?key]))
      reason: Forbidden
      message: cloudcore may set only kubetether's own annotations on a Service or an Ingress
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
