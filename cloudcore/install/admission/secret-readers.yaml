# cloudcore reads Secrets with its own rights. This policy stops an author from having it send a Secret that
# the author may not read.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: secret-readers.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    # Not matched: ClusterObjectSync, which cannot name a Secret, and status updates that send nothing.
    resourceRules:
      - apiGroups: [reliablesyncs.kubeedge.io]
        apiVersions: ["*"]
        resources: [objectsyncs]
        operations: [CREATE, UPDATE]
      - apiGroups: [kubetether.io]
        apiVersions: ["*"]
        resources: [syncpolicies, clustersyncpolicies, edgeapps, edgeapps/status, edgerollouts]
        operations: [CREATE, UPDATE]
      - apiGroups: [operations.kubeedge.io]
        apiVersions: ["*"]
        resources: [imageprepulljobs]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-no-receipt
      expression: >-
        request.kind.kind != 'ObjectSync' || !object.metadata.?labels[?'kubetether.io/receipt'].hasValue()
    # Metadata counts too: removing the label turns a receipt into a pin, `node` retargets a pin, `keep` restarts a job.
    # During a pre-pull, an EdgeApp's `status.image` is what runs with the app's Secrets.
    # A request to an EdgeRollout can send the Secrets of any revision in its history.
    - name: may-send-something-new
      expression: >-
        oldObject == null || object.?spec != oldObject.?spec
        || (request.kind.kind == 'ObjectSync' && oldObject.metadata.?labels[?'kubetether.io/receipt'].hasValue())
        || (request.kind.kind == 'EdgeApp' && object.?status.?image != oldObject.?status.?image
          && object.?status.?image.orValue(object.spec.image) != object.spec.image)
        || (request.kind.kind == 'EdgeRollout' && object.metadata.?annotations[?'kubetether.io/request'].hasValue()
          && object.metadata.?annotations[?'kubetether.io/request'] != oldObject.metadata.?annotations[?'kubetether.io/request'])
        || ['kubetether.io/node', 'kubetether.io/keep'].exists(key,
          object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
  variables:
    - name: spec
      expression: "dyn(object).?spec.orValue({})"
    - name: scope
      expression: "request.kind.kind in ['ObjectSync', 'SyncPolicy', 'EdgeApp', 'EdgeRollout'] ? request.namespace : ''"
    - name: appSecrets
      expression: >-
        variables.spec.?imagePullSecrets.orValue([]).map(secret, string(secret.name))
        + variables.spec.?environments.orValue([]).map(
            variable, string(variable.?valueFrom.?secretKeyRef.?name.orValue(''))).filter(name, name != '')
    - name: entries
      expression: >-
        (request.kind.kind == 'ObjectSync'
          ? dyn([{
              'apiVersion': dyn(variables.spec.?objectAPIVersion.orValue('')),
              'kind': dyn(variables.spec.?objectKind.orValue('')),
              'names': dyn([variables.spec.?objectName.orValue('')])}])
          : size(variables.appSecrets) > 0
          ? dyn([{'apiVersion': dyn('v1'), 'kind': dyn('Secret'), 'names': dyn(variables.appSecrets)}])
          : dyn(variables.spec.?resources.orValue([]))
        ).filter(entry, entry.apiVersion == 'v1' && entry.kind.lowerAscii() in ['secret', 'secrets'])
    - name: imageSecrets
      expression: "string(variables.spec.?imagePrePullTemplate.?imageSecrets.orValue(''))"
    # Each permission is verb/namespace/name, where an empty part means all. Joining and splitting flattens the lists.
    # A pattern finds the pull Secrets, because CEL and cloudcore differ on what is white space.
    - name: reads
      expression: >-
        variables.imageSecrets.findAll('[a-z0-9][-a-z0-9]*/[a-z0-9][-a-z0-9.]*').map(found, 'get/' + found)
        + variables.entries.map(entry,
            (variables.scope == '' ? dyn(entry.?namespaces.orValue([''])) : dyn([variables.scope])).map(place,
              has(entry.names)
                ? entry.names.map(name, 'get/' + string(place) + '/' + string(name)).join(',')
                : 'list/' + string(place) + '/'
            ).join(',')
          ).join(',').split(',').filter(read, read != '')
    - name: mayGetAll
      expression: authorizer.group('').resource('secrets').namespace(variables.scope).check('get').allowed()
    - name: mayListAll
      expression: authorizer.group('').resource('secrets').namespace(variables.scope).check('list').allowed()
    - name: mayReadAll
      expression: >-
        (size(variables.entries) == 0 && variables.imageSecrets == '') || (variables.mayGetAll && variables.mayListAll)
        || variables.reads.all(read, read.startsWith('get/') ? variables.mayGetAll : variables.mayListAll)
    # A message cannot use the authorizer, even through a variable.
    - name: asks
      expression: variables.reads.map(read, read.split('/', 3))
    - name: refusals
      expression: >-
        variables.asks.map(ask, 'it would send Secrets that you may not read: you need `' + ask[0] + '` on '
          + (ask[2] == '' ? 'the Secrets' : 'the Secret ' + ask[2])
          + (ask[1] == '' ? ' in all namespaces' : ' in the namespace ' + ask[1]))
  # CEL's budget allows an expression 2 calls to the authorizer and a policy 28, so the loop is written out.
  validations:
    - expression: variables.mayReadAll || size(variables.asks) <= 20
      reason: Forbidden
      message: >-
        it needs over 20 separate permissions on Secrets, which is more than can be checked:
        split it, or have it applied by someone who may read all the Secrets within its reach
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 0 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[0][1]).name(variables.asks[0][2]).check(variables.asks[0][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[0])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 1 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[1][1]).name(variables.asks[1][2]).check(variables.asks[1][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[1])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 2 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[2][1]).name(variables.asks[2][2]).check(variables.asks[2][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[2])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 3 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[3][1]).name(variables.asks[3][2]).check(variables.asks[3][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[3])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 4 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[4][1]).name(variables.asks[4][2]).check(variables.asks[4][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[4])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 5 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[5][1]).name(variables.asks[5][2]).check(variables.asks[5][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[5])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 6 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[6][1]).name(variables.asks[6][2]).check(variables.asks[6][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[6])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 7 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[7][1]).name(variables.asks[7][2]).check(variables.asks[7][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[7])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 8 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[8][1]).name(variables.asks[8][2]).check(variables.asks[8][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[8])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 9 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[9][1]).name(variables.asks[9][2]).check(variables.asks[9][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[9])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 10 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[10][1]).name(variables.asks[10][2]).check(variables.asks[10][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[10])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 11 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[11][1]).name(variables.asks[11][2]).check(variables.asks[11][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[11])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 12 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[12][1]).name(variables.asks[12][2]).check(variables.asks[12][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[12])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 13 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[13][1]).name(variables.asks[13][2]).check(variables.asks[13][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[13])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 14 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[14][1]).name(variables.asks[14][2]).check(variables.asks[14][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[14])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 15 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[15][1]).name(variables.asks[15][2]).check(variables.asks[15][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[15])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 16 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[16][1]).name(variables.asks[16][2]).check(variables.asks[16][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[16])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 17 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[17][1]).name(variables.asks[17][2]).check(variables.asks[17][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[17])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 18 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[18][1]).name(variables.asks[18][2]).check(variables.asks[18][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[18])
    - expression: >-
        variables.mayReadAll || size(variables.asks) <= 19 || authorizer.group('').resource('secrets')
        .namespace(variables.asks[19][1]).name(variables.asks[19][2]).check(variables.asks[19][0]).allowed()
      reason: Forbidden
      messageExpression: string(variables.refusals[19])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: secret-readers.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: secret-readers.kubetether.io
  validationActions: [Deny]
