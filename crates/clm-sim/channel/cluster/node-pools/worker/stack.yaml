{{- $pool := .NodePool }}
{{- $outputs := .Values.ClusterStackOutputs }}
{{- $groups := split $pool.ConfigItems.zones ";" }}
{{- if eq $pool.ConfigItems.group_per_zone "true" }}{{ $groups = split $pool.ConfigItems.zones "," }}{{ end -}}
Resources:
  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: {{ $pool.ConfigItems.node_image }}
        InstanceType: {{ $pool.InstanceType }}
        SecurityGroupIds: ["{{ $outputs.NodeSecurityGroup }}"]
        UserData: "{{ .Values.UserData }}"
{{- range $number, $zones := $groups }}
  Group{{ $number }}:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      MinSize: "{{ asgSize $pool.MinSize (len $groups) }}"
      MaxSize: "{{ asgSize $pool.MaxSize (len $groups) }}"
      AvailabilityZones: [{{ $zones }}]
  {{- if $pool.IsMaster }}
      LoadBalancerNames: ["{{ $outputs.ApiBalancer }}"]
  {{- end }}
  {{- if eq $pool.ConfigItems.load_balanced "true" }}
      TargetGroupARNs: ["{{ $outputs.Targets }}"]
  {{- end }}
  {{- if $pool.IsSpot }}
      MixedInstancesPolicy:
        InstancesDistribution:
          OnDemandBaseCapacity: {{ or (index $pool.ConfigItems "on_demand_base") 0 }}
          OnDemandPercentageAboveBaseCapacity: 0
        LaunchTemplate:
          LaunchTemplateSpecification:
            LaunchTemplateId: !Ref LaunchTemplate
            Version: !GetAtt LaunchTemplate.LatestVersionNumber
          Overrides:
    {{- range $pool.InstanceTypes }}
            - InstanceType: {{ . }}
    {{- end }}
  {{- else }}
      LaunchTemplate:
        LaunchTemplateId: !Ref LaunchTemplate
        Version: !GetAtt LaunchTemplate.LatestVersionNumber
  {{- end }}
{{- end }}
