# Stand-ins for KEDA's and the Prometheus Operator's definitions, with just the fields that the chart uses.
# They catch a wrong type or a stray field. They cannot show that those projects accept the objects.
apiVersion: v1
kind: List
items:
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: scaledobjects.keda.sh}
    spec:
      group: keda.sh
      scope: Namespaced
      names: {kind: ScaledObject, plural: scaledobjects}
      versions:
        - name: v1alpha1
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  required: [scaleTargetRef, triggers]
                  properties:
                    scaleTargetRef: {type: object, properties: {name: &text {type: string}}}
                    minReplicaCount: &number {type: integer}
                    maxReplicaCount: *number
                    fallback: {type: object, properties: {failureThreshold: *number, replicas: *number}}
                    advanced: &anything {type: object, x-kubernetes-preserve-unknown-fields: true}
                    triggers:
                      type: array
                      items:
                        type: object
                        properties:
                          type: *text
                          metricType: *text
                          metadata: &texts {type: object, additionalProperties: *text}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: servicemonitors.monitoring.coreos.com}
    spec:
      group: monitoring.coreos.com
      scope: Namespaced
      names: {kind: ServiceMonitor, plural: servicemonitors}
      versions:
        - name: v1
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  required: [selector, endpoints]
                  properties:
                    selector: *anything
                    endpoints:
                      type: array
                      items: {type: object, properties: {port: *text, path: *text, interval: *text}}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: prometheusrules.monitoring.coreos.com}
    spec:
      group: monitoring.coreos.com
      scope: Namespaced
      names: {kind: PrometheusRule, plural: prometheusrules}
      versions:
        - name: v1
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec:
                  type: object
                  properties:
                    groups:
                      type: array
                      items:
                        type: object
                        properties:
                          name: *text
                          rules:
                            type: array
                            items:
                              type: object
                              properties: {alert: *text, expr: *text, for: *text, labels: *texts, annotations: *texts}
