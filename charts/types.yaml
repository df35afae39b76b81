# What a `# @schema NAME` comment in a values.yaml stands for.
name: &name {type: string, pattern: "^([a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?)?$"}
names: {type: array, items: {<<: *name, minLength: 1}}
label: {type: string, pattern: &label "^([A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?)?$"}
labels: {type: object, additionalProperties: {type: [string, integer, boolean], pattern: *label}}
texts: {type: object, additionalProperties: {type: [string, integer, boolean]}}
image: {type: string, pattern: "^(\\w[-\\w.:@]*(/[-\\w.:@]+)*/?)?$"}
# A values file's numbers pass through a float, which would change a longer one.
tag: {type: [string, integer], pattern: "^(\\w[-\\w.]{0,127})?$", minimum: 0, maximum: 999999999999999}
kind: {type: string, enum: ["", pytorchjob, job, trainjob]}
memory: {type: string, pattern: "^(\\d+(\\.\\d{1,3})?[MGT]i?)?$"}
resources:
  type: object
  propertyNames: {pattern: "^(.+/.+|hugepages-\\w+|ephemeral-storage)$"}
  additionalProperties: {type: [string, integer], pattern: "^\\d+([KMGT]i|[kMGT])?$", minimum: 1}
tolerations:
  type: array
  items:
    type: object
    additionalProperties: false
    properties:
      key: {type: string}
      operator: {enum: [Equal, Exists]}
      value: {type: string}
      effect: {enum: [NoSchedule, PreferNoSchedule, NoExecute]}
      tolerationSeconds: {type: integer}
volumes:
  type: array
  items:
    type: object
    additionalProperties: false
    required: [claim, path]
    properties:
      claim: {<<: *name, minLength: 1}
      path: {type: string, pattern: "^(/[^:/]+)+$"}
      readOnly: {type: boolean}
